"""The public functions, as the contract applied to each row in turn. Results stay float64."""

import functools
import math
import secrets
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from logitkit.kernels import LogitsError
from logitkit.reference import contract
from logitkit.reference.contract import Floats, Row

_CUTS = ("temperature", "top_k", "top_p", "min_p", "temperature_last")


def _of_row(name: str, value: Any, index: tuple[int, ...]) -> Any:
    if name == "mask":
        shared = value is None or np.size(value) == np.shape(value)[-1]
        return value if shared else np.asarray(value)[index]
    value = np.array(value, object)  # widens float32 settings, and keeps large seeds whole
    return value[index] if value.ndim else value.item()


def _by_row(*marks: float) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Lifts a function of one row to a batch. `marks` stand for its results on a refused row."""

    def lift(function: Callable[..., Any]) -> Callable[..., Any]:
        def on_row(row: NDArray[Any], flat: int, errors: str, *args: Any, **settings: Any) -> Any:
            try:
                found = function(row, *args, **settings)
                return found if len(marks) > 1 else (found,)
            except LogitsError as error:
                if errors == "raise":
                    raise LogitsError(flat, error.cause) from None
                blank = function(np.zeros(len(row)), *args)
                return tuple(map(np.full_like, blank if len(marks) > 1 else (blank,), marks))

        @functools.wraps(function)
        def on_batch(logits: ArrayLike, *args: Any, errors: str = "raise", **settings: Any) -> Any:
            rows, results = np.asarray(logits), []
            for flat, index in enumerate(np.ndindex(rows.shape[:-1])):
                own = {name: _of_row(name, value, index) for name, value in settings.items()}
                own_args = (_of_row("", value, index) for value in args)
                with np.errstate(all="ignore"):
                    results.append(on_row(rows[index], flat, errors, *own_args, **own))
            parts = [np.array(part) for part in zip(*results, strict=True)]
            parts = [part.reshape(rows.shape[:-1] + part.shape[1:])[()] for part in parts]
            return tuple(parts) if len(marks) > 1 else parts[0]

        return on_batch

    return lift


def survivors(logits: NDArray[Any], **settings: Any) -> Row:
    cuts = {name: settings.pop(name) for name in _CUTS if name in settings}
    return contract.cut(contract.read(logits, **settings), **cuts)


@_by_row(-1)
def _sample(
    logits: NDArray[Any],
    temperature: float = 1.0,
    seed: int | None = None,
    step: int | None = None,
    sequence: int = 0,
    draw: float | None = None,
    **settings: Any,
) -> int:
    row = survivors(logits, temperature=temperature, **settings)
    if draw is not None:
        return int(row.ranked[contract.quantile(row, temperature, draw)])
    seed = secrets.randbits(64) if seed is None else seed
    return int(row.ranked[contract.scores(row, temperature, seed, step or 0, sequence).argmax()])


def sample(logits: ArrayLike, *, seed: Any = None, sequence: Any = None, **settings: Any) -> Any:
    batch = np.shape(logits)[:-1]
    if sequence is None:
        sequence = 0 if np.ndim(seed) else np.arange(math.prod(batch)).reshape(batch)
    return _sample(logits, seed=seed, sequence=sequence, **settings)


@_by_row(np.nan)
def filter_logits(logits: NDArray[Any], **settings: Any) -> Floats:
    row = survivors(logits, **settings)
    filtered = np.full(len(logits), -np.inf)
    filtered[row.ranked] = row.y[row.ranked]
    return filtered


@_by_row(-1)
def argmax(logits: NDArray[Any], **adjustments: Any) -> int:
    return int(contract.read(logits, **adjustments).ranked[0])


@_by_row(np.nan)
def softcap(logits: NDArray[Any], cap: float, vocab_size: int | None = None) -> Floats:
    return contract.read(logits, cap, vocab_size=vocab_size).y


def _log_total(row: Row, temperature: float) -> float:
    return float(np.log(np.exp(contract.log_weights(row, temperature)).sum()))


def _logprobs(row: Row, temperature: float) -> Floats:
    return (row.y - row.y[row.ranked[:1]]) / temperature - _log_total(row, temperature)


@_by_row(np.nan)
def logsumexp(logits: NDArray[Any], temperature: float = 1.0, **adjustments: Any) -> float:
    row = contract.read(logits, **adjustments)
    return float(row.y.max() / temperature + _log_total(row, temperature))


@_by_row(np.nan)
def log_softmax(logits: NDArray[Any], temperature: float = 1.0, **adjustments: Any) -> Floats:
    return _logprobs(contract.read(logits, **adjustments), temperature)


@_by_row(np.nan)
def entropy(logits: NDArray[Any], temperature: float = 1.0, **adjustments: Any) -> float:
    logprobs = _logprobs(contract.read(logits, **adjustments), temperature)
    logprobs = logprobs[logprobs > -np.inf]
    return float(-np.sum(np.exp(logprobs) * logprobs))


@_by_row(np.nan)
def nll(
    logits: NDArray[Any],
    target: int,
    temperature: float = 1.0,
    ignore_index: int = -100,
    **adjustments: Any,
) -> float:
    if target == ignore_index:
        return 0.0
    return float(-_logprobs(contract.read(logits, **adjustments), temperature)[target])


def _best(row: Row, values: Floats, k: int) -> tuple[NDArray[np.intp], Floats]:
    ids = np.concatenate([row.ranked, np.full(k, -1)])[:k]
    return ids, np.where(ids >= 0, values[ids], -np.inf)


@_by_row(-1, np.nan)
def top_k(logits: NDArray[Any], k: int, **adjustments: Any) -> tuple[NDArray[np.intp], Floats]:
    row = contract.read(logits, **adjustments)
    return _best(row, row.y, k)


@_by_row(-1, np.nan)
def top_logprobs(
    logits: NDArray[Any], n: int, temperature: float = 1.0, **adjustments: Any
) -> tuple[NDArray[np.intp], Floats]:
    row = contract.read(logits, **adjustments)
    return _best(row, _logprobs(row, temperature), n)


def merge(
    rows: Sequence[ArrayLike],
    weights: Sequence[float] | None = None,
    mode: str = "logits",
    **options: Any,
) -> Any:
    weights = [1.0] * len(rows) if weights is None else [float(weight) for weight in weights]
    total = math.fsum(weights) if min(weights) >= 0 else 1.0
    members = [(w / total, row) for w, row in zip(weights, rows, strict=True) if w / total]
    with np.errstate(all="ignore"):
        if mode == "probs":
            terms = [math.log(weight) + log_softmax(row, **options) for weight, row in members]
            return np.logaddexp.reduce(terms)
        wide = [(weight, np.asarray(row).astype(np.float64)) for weight, row in members]
        merged = sum(np.where(x == np.inf, x, weight * x) for weight, x in wide)
        banned = np.any([x == -np.inf for _, x in wide], axis=0)
    return filter_logits(np.where(banned, -np.inf, merged), **options)
