"""The few operations that NumPy, torch and CuPy spell differently."""

import sys
from typing import Any

import numpy as np

from logitkit.kernels._native import on_device


def library_of(array: Any) -> Any:
    """NumPy, torch or CuPy, for the functions that all three spell alike."""
    return sys.modules[type(array).__module__.partition(".")[0]]


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def cast(array: Any, dtype: str) -> Any:
    return array.to(getattr(library_of(array), dtype)) if is_tensor(array) else array.astype(dtype)


def take(array: Any, columns: Any) -> Any:
    """Each row's own columns."""
    if is_tensor(array):
        return array.gather(-1, columns)
    return library_of(array).take_along_axis(array, columns, -1)


def stable_order(keys: Any) -> Any:
    if is_tensor(keys):
        return keys.argsort(dim=-1, stable=True)
    return library_of(keys).argsort(keys, -1, "stable")


def beside(array: Any, values: Any) -> Any:
    """The values, on the array's device."""
    if on_device(values):
        return values
    if is_tensor(array):
        return library_of(array).from_numpy(np.array(values)).to(array.device, non_blocking=True)
    with array.device:
        return library_of(array).asarray(values)


def full(array: Any, shape: tuple[int, ...], value: float) -> Any:
    """Float64, on the array's device."""
    library = library_of(array)
    if is_tensor(array):
        return array.new_full(shape, value, dtype=library.float64)
    return library.full_like(array, value, dtype=library.float64, shape=shape)
