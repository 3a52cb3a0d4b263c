"""logitkit as the sampler of mlx-lm."""
