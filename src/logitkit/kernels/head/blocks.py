"""A call's positions, taken a block at a time as if they were one batch."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from logitkit.kernels import LogitsError
from logitkit.kernels.arrays import library_of

Settings = Mapping[str, Any]


def even_spans(count: int, most: int) -> list[slice]:
    """Alike in length, and on multiples of 64 where that is possible, which products like best."""
    unit = 64 if most >= 64 else 1
    pieces = math.ceil(count / (most // unit * unit)) if count > most else 1
    step = max(math.ceil(count / pieces / unit), 1) * unit
    return [slice(start, min(start + step, count)) for start in range(0, max(count, 1), step)]


def in_blocks(
    batch: tuple[int, ...],
    most: int,
    settings: Settings,
    compute: Callable[[slice, Settings], Any],
) -> Any:
    """Joins what `compute` makes of flat spans of positions and of their share of the settings."""
    columns = {name: _by_row(name, value, batch) for name, value in settings.items()}
    columns = {name: column for name, column in columns.items() if column is not None}
    if settings.get("seed") is not None and settings["sequence"] is None and "seed" not in columns:
        columns["sequence"] = range(math.prod(batch))
    results = []
    for span in even_spans(math.prod(batch), most):
        own = {name: column[span] for name, column in columns.items()}
        try:
            results.append(compute(span, {**settings, **own}))
        except LogitsError as error:
            raise LogitsError(span.start + error.row, error.cause) from None
        except (TypeError, ValueError) as error:
            if named := re.fullmatch(r"row (\d+)(: .*)", str(error)):
                raise type(error)(f"row {span.start + int(named[1])}{named[2]}") from None
            raise
    if isinstance(results[0], tuple):
        return tuple(_joined(parts, batch) for parts in zip(*results, strict=True))
    return _joined(results, batch)


def _joined(parts: Any, batch: tuple[int, ...]) -> Any:
    return library_of(parts[0]).concatenate(parts).reshape(*batch, *parts[0].shape[1:])


def _by_row(name: str, value: Any, batch: tuple[int, ...]) -> Any:
    """The flat values of a setting that differs by row; None if all rows share it."""
    is_list = isinstance(value, list | tuple | range)
    if name == "mask":
        value = np.asarray(value) if is_list else value
        if getattr(value, "ndim", 0) < 2 or math.prod(value.shape[:-1]) == 1:
            return None
        shape, rest = tuple(value.shape[:-1]), value.shape[-1:]
    elif is_list or getattr(value, "ndim", 0) > 0 or name == "targets":
        if not hasattr(value, "shape"):
            value = np.array(value, object)  # So that large seeds are not rounded.
        shape, rest = tuple(value.shape), ()
    else:
        return None
    if shape != batch:
        raise ValueError(f"{name} must have one value per row, shape {batch}, got shape {shape}")
    flat = value.reshape(-1, *rest)
    return flat.tolist() if flat.dtype == object else flat
