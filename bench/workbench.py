"""Buffers that are freshly written before each call, as a model leaves its logits."""

import functools
from collections.abc import Callable

import numpy as np
from rows import rows_of

# llama.cpp's own.
DEFAULT = {"top_k": 40, "top_p": 0.95, "min_p": 0.05, "temperature": 0.8, "temperature_last": True}
WIDTHS = [32_000, 49_152, 128_256, 151_936, 250_002]


def wide_goals(width: int, goals: dict[str, float]) -> dict[str, float]:
    """Goals are set for vocabularies from 128k up."""
    return goals if width >= 128_000 else {}


def fresh(
    kind: str, width: int, dtype: object = np.float32
) -> tuple[np.ndarray, list[Callable[[], None]]]:
    rows = rows_of(kind, width).astype(dtype)
    x = rows[0].copy()
    return x, [functools.partial(np.copyto, x, row) for row in rows]


def fresh_rows(count: int, width: int) -> tuple[list[np.ndarray], list[Callable[[], object]]]:
    """Several buffers of real rows, as from several models."""
    rows, writes = zip(*(fresh("real", width) for _ in range(count)), strict=True)
    return list(rows), [
        lambda i=i: [own[i + n]() for n, own in enumerate(writes)] for i in range(16)
    ]
