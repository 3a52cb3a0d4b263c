"""Limits that keep a vast or endless argument from filling the memory."""

import math
from itertools import islice
from operator import length_hint
from typing import Any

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
