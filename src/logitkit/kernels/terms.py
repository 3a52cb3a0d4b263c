"""Each row's constants for the gradient kernel."""

from typing import Any, NamedTuple

import numpy as np

from logitkit.kernels._rows import on_device
from logitkit.kernels.arrays import is_tensor, library_of, to_device_of


class Terms(NamedTuple):
    """C's `lk_terms`. Each is a number, or a flat float64 array with a value for each row."""

    temperature: Any = 1
    softcap: Any = 0
    vocab_size: Any = 0
    logsumexp: Any = 0
    other_logsumexp: Any = 0
    target: Any = 0
    ignore_index: Any = np.nan
    of_p: Any = 0
    of_log: Any = 0
    of_q: Any = 0
    of_target: Any = 0

    def of_rows(self, rows: slice) -> "Terms":
        return Terms(*(x if isinstance(x, int | float) else x[rows] for x in self))


def make_terms(logsumexp: Any, **terms: Any) -> Terms:
    """From settings as the kernels take them. None stands for a term's default."""
    given = {name: value for name, value in terms.items() if value is not None}
    columns = {name: _column(name, value, logsumexp) for name, value in given.items()}
    return Terms(logsumexp=logsumexp.reshape(-1), **columns)


def _column(name: str, value: Any, like: Any) -> Any:
    if isinstance(value, int | float):
        return value
    if is_tensor(value) and is_tensor(like):
        return value.to(like).expand(like.shape).reshape(-1)
    if on_device(value):
        return (value + library_of(like).zeros_like(like)).reshape(-1)
    items = np.array(value, object)
    items = np.where(items == None, Terms._field_defaults[name], items)  # noqa: E711 (of each item)
    items = np.broadcast_to(items, like.shape).astype(np.float64).reshape(-1)
    return items if isinstance(like, np.ndarray) else to_device_of(like, items)
