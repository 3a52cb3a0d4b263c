"""The kernels as torch operators, with gradients. It imports torch, so only tensors lead here."""
