"""Tiles small enough that tiny heads need many, and weights whose products are exact."""

from contextlib import contextmanager
from unittest import mock

import numpy as np

from logitkit.kernels.head import tiled

TOKENS, FEATURES, BATCH = 701, 24, (3, 9)


@contextmanager
def tiny_tiles():
    sizes = {"SLICE_BYTES": 2000, "ROWS_BYTES": 12_000, "DEVICE_ROWS_BYTES": 12_000}
    with mock.patch.multiple(tiled, BLOCK_POSITIONS=7, **sizes):
        yield


def exact_arrays():
    """Weight, bias, hidden states and targets. Even bfloat16 holds the logits, and many tie."""
    random = np.random.default_rng(0)
    weight, bias, hidden = (
        random.integers(-2, 3, shape).astype(np.float32) / divisor
        for shape, divisor in (((TOKENS, FEATURES), 2), (TOKENS, 2), ((*BATCH, FEATURES), 1))
    )
    return weight, bias, hidden, random.integers(0, TOKENS, BATCH)
