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
    kind: str, width: int, dtype: object = np.float32, batch: int = 1, inputs: int = 48
) -> tuple[np.ndarray, list[Callable[[], None]]]:
    """A buffer, and a call for each input that writes it there. A batch has one input."""
    rows = rows_of(kind, width)
    if batch > 1:
        rows = np.resize(rows, (1, batch, width))
    rows = rows[:: max(len(rows) // inputs, 1)].astype(dtype)
    x = rows[0].copy()
    return x, [functools.partial(np.copyto, x, row) for row in rows]


def fresh_rows(count: int, width: int) -> tuple[list[np.ndarray], list[Callable[[], object]]]:
    """Several buffers of real rows, as from several models."""
    rows, writes = zip(*(fresh("real", width) for _ in range(count)), strict=True)
    return list(rows), [
        lambda i=i: [own[i + n]() for n, own in enumerate(writes)] for i in range(16)
    ]


def history(length: int) -> list[int]:
    """Zipf's law, and a fifth of it copied from earlier, as in text."""
    rng = np.random.default_rng(0)
    tokens = np.minimum(rng.zipf(1.2, length), 30_000) * 7 % 32_000
    for start in range(50, length - 10, 50):
        source = rng.integers(start - 10)
        tokens[start : start + 10] = tokens[source : source + 10]
    return tokens.tolist()
