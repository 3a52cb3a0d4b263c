"""The contract's five steps, on one row."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from logitkit.kernels import LogitsError
from logitkit.reference.noise import TOKEN_USE, exponentials

Floats = NDArray[np.float64]
Ids = NDArray[np.intp]


class Row(NamedTuple):
    y: Floats
    ranked: Ids  # the finite tokens, best first


def widen(logits: NDArray[Any], capped: bool) -> Floats:
    """Float64. Under a softcap, the dtype's lowest finite value is a ban."""
    x = logits.astype(np.float64)
    lowest = {"float16": -65504.0, "bfloat16": -(2 - 2**-7) * 2.0**127}.get(logits.dtype.name)
    lowest = lowest or float(np.finfo(np.float32 if logits.dtype == "f4" else np.float64).min)
    return np.where(capped & (x == lowest), -np.inf, x)


def allowed_by(mask: Any, width: int) -> NDArray[np.bool_]:
    flags = np.ascontiguousarray(mask).ravel()
    if flags.dtype != bool:
        flags = np.unpackbits(flags.view(np.uint8), bitorder="little").astype(bool)
    return np.concatenate([flags, np.zeros(width, bool)])[:width]


def adjust(
    logits: NDArray[Any],
    softcap: float | None = None,
    logit_bias: Mapping[int, float] | None = None,
    mask: Any = None,
    vocab_size: int | None = None,
) -> tuple[Floats, Floats]:
    """Step 1: x and y, both -inf where a token is out."""
    x = widen(logits, softcap is not None)
    bias = np.zeros(len(x))
    for token, offset in (logit_bias or {}).items():
        bias[token] = offset
    x[bias == -np.inf] = -np.inf
    if mask is not None:
        x[~allowed_by(mask, len(x))] = -np.inf
    x[vocab_size or len(x) :] = -np.inf
    y = x.copy()
    if softcap is not None:
        # The C library's tanh: NumPy's own rounds another way on some CPUs, which moves ties.
        y = np.array([softcap * math.tanh(v / softcap) if math.isfinite(v) else v for v in x])
    return x, y + bias


def rank(x: Floats, y: Floats, capped: bool) -> Row:
    """Steps 2 and 3."""
    for cause, bad in ("NaN", np.isnan(y)), ("+inf", y == np.inf):
        if bad.any():
            raise LogitsError(0, f"the logit of token {bad.argmax()} is {cause}")
    finite = np.flatnonzero(y > -np.inf)
    if not len(finite):
        raise LogitsError(0, "no token is left: all are -inf, masked or banned")
    return Row(y, finite[np.lexsort((finite, -x[finite] * capped, -y[finite]))])


def read(logits: NDArray[Any], softcap: float | None = None, **adjustments: Any) -> Row:
    return rank(*adjust(logits, softcap, **adjustments), softcap is not None)


def log_weights(row: Row, temperature: float) -> Floats:
    """Of the ranked tokens."""
    y: Floats = row.y[row.ranked]
    return (y - y[:1]) / temperature


def keep_first(row: Row, count: int | np.integer[Any]) -> Row:
    return Row(row.y, row.ranked[: max(int(count), 1)])


def within_top_p(weights: Floats, top_p: float) -> int:
    through = np.cumsum(weights)
    return 1 + int(np.sum(through[:-1] < top_p * through[-1]))


def cut(
    row: Row,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    temperature_last: bool = False,
) -> Row:
    """Step 4."""
    if temperature == 0:
        return keep_first(row, 1)
    cut_temperature = 1.0 if temperature_last else temperature
    if top_k is not None and top_k > 0:
        row = keep_first(row, top_k)
    if top_p is not None and top_p < 1:
        row = keep_first(row, within_top_p(np.exp(log_weights(row, cut_temperature)), top_p))
    if min_p:
        row = keep_first(row, np.count_nonzero(np.exp(log_weights(row, cut_temperature)) >= min_p))
    return row


def scores(
    row: Row, temperature: float, seed: int, step: int, sequence: int, use: int = TOKEN_USE
) -> Floats:
    """Step 5: the survivor with the greatest is drawn."""
    noise = exponentials(row.ranked, seed, step, sequence, use)
    return log_weights(row, temperature or 1.0) - np.log(noise)


def quantile(row: Row, temperature: float, draw: float) -> int:
    """Step 5 with the caller's uniform: the drawn survivor's rank, from 0."""
    weights = np.exp(log_weights(row, temperature or 1.0))
    through = np.cumsum(weights)
    return int(min(np.sum(through <= draw * through[-1]), np.count_nonzero(weights) - 1))
