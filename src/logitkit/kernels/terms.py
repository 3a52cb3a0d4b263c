"""Each row's constants for the gradient kernel, as `lk_terms` in C has them."""

from typing import Any

import numpy as np

from logitkit.kernels._rows import on_device
from logitkit.kernels.arrays import is_tensor, library_of, to_device_of

NAMES = (
    *("temperature", "softcap", "vocab_size", "logsumexp", "other_logsumexp", "target"),
    *("of_p", "of_log", "of_q", "of_target"),
)


def make_terms(like: Any, **columns: Any) -> Any:
    """[rows, term], where `like` is a float64 array with a value for each row.

    A column is a scalar or has a value for each row. None is 0, or 1 for the temperature.
    """
    library = library_of(like)
    terms = library.tile(library.zeros_like(like).reshape(-1, 1), (1, len(NAMES)))
    for name, given in {"temperature": None, **columns}.items():
        default = int(name == "temperature")
        value = default if given is None else given
        if not isinstance(value, int | float):
            terms[:, NAMES.index(name)] = _column(value, default, like).reshape(-1)
        elif value:
            terms[:, NAMES.index(name)] = value
    return terms


def _column(value: Any, default: int, like: Any) -> Any:
    if on_device(value) or (is_tensor(value) and is_tensor(like)):
        return value
    items = np.array(value, object)
    items = np.where(items == None, default, items).astype(np.float64)  # noqa: E711 (of each item)
    return items if isinstance(like, np.ndarray) else to_device_of(like, items)
