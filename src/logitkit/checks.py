"""Checks on plain arguments. Their limits keep a vast or endless one from filling the memory."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from numbers import Real
from operator import index, length_hint
from typing import TYPE_CHECKING, Any, Literal, SupportsIndex, TypeAlias, get_args

if TYPE_CHECKING:
    import threading

Errors: TypeAlias = Literal["raise", "mark"]

MAX_ITEMS = 2**24
MAX_ROWS = 2**28


def bounded_list(values: Any, name: str, most: int = MAX_ITEMS) -> list[Any]:
    """A new list. A range or a broadcast array is refused before its items take any memory."""
    is_array = hasattr(values, "tolist") and getattr(values, "ndim", 0) > 0
    if (math.prod(values.shape) if is_array else length_hint(values)) <= most:
        items: list[Any] = values.tolist() if is_array else list(islice(values, most + 1))
        if len(items) <= most:
            return items
    raise ValueError(f"{name} must hold at most {most} items")


def check_bool(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {value!r}")


def check_integer(name: str, value: SupportsIndex, low: int, high: int | None = None) -> int:
    """`value` as an int from `low` to `high`, both included."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    number = index(value)
    if number < low or (high is not None and number > high):
        allowed = f"at least {low}" if high is None else f"from {low} to {high}"
        raise ValueError(f"{name} must be {allowed}, got {number}")
    return number


def check_tokens(
    tokens: Iterable[SupportsIndex], vocab_size: int, name: str = "tokens"
) -> list[int]:
    """`tokens` as a new list of ids that exist."""
    if isinstance(tokens, str | bytes | bytearray):
        raise TypeError(f"expected token ids, got {type(tokens).__name__}")
    items = bounded_list(tokens, name)
    return [check_integer("a token id", token, 0, vocab_size - 1) for token in items]


def check_real(name: str, value: object, low: float = -math.inf, high: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a float, got {value!r}")
    if not (math.isfinite(number := float(value)) and low <= number <= high):
        allowed = "" if (low, high) == (-math.inf, math.inf) else f" and in [{low}, {high}]"
        raise ValueError(f"{name} must be finite{allowed}, got {value}")
    return number


def check_choice(name: str, value: object, literal: object) -> None:
    if value not in get_args(literal):
        choices = " or ".join(f'"{each}"' for each in get_args(literal))
        raise ValueError(f"{name} must be {choices}, got {value!r}")


def refuse_options(subject: str, **options: object) -> None:
    """None stands for an option that was not given."""
    for name, value in options.items():
        if value is not None:
            raise ValueError(f"{name} does not apply to {subject}")


@contextmanager
def one_thread_at_a_time(lock: threading.Lock, name: str) -> Iterator[None]:
    """A second thread gets an error. Waiting could last for ever after a fork."""
    if not lock.acquire(blocking=False):
        raise RuntimeError(f"this {name} is in use by another thread")
    try:
        yield
    finally:
        lock.release()
