"""The few operations that NumPy, torch and CuPy spell differently."""

import sys
from typing import Any

import numpy as np


def library_of(array: Any) -> Any:
    """NumPy, torch or CuPy, for the functions that all three spell alike."""
    return sys.modules[type(array).__module__.partition(".")[0]]


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def to_device_of(array: Any, values: Any) -> Any:
    """The values, on the array's device."""
    if is_tensor(array):
        return library_of(array).from_numpy(np.array(values)).to(array.device, non_blocking=True)
    with array.device:
        return library_of(array).asarray(values)
