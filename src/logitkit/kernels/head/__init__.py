"""From hidden states to results, a tile of logits at a time."""

from logitkit.kernels.head.layer import Layer, layer_of_arrays
from logitkit.kernels.head.matrix import Matrix
from logitkit.kernels.head.tiled import TiledHead

__all__ = ["Layer", "Matrix", "TiledHead", "layer_of_arrays"]
