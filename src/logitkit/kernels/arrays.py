"""The few operations that NumPy, torch and CuPy spell differently."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np


def library_of(array: Any) -> Any:
    """NumPy, torch or CuPy, for the functions that all three spell alike."""
    if is_tensor(array):  # torch.compile cannot follow the general case.
        return sys.modules["torch"]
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


def is_compiling() -> bool:
    """Whether torch.compile is tracing the caller."""
    torch = sys.modules.get("torch")
    return torch is not None and bool(torch.compiler.is_compiling())


def needs_gradient(*values: object) -> bool:
    """Whether autograd would follow any of these tensors or Rows."""
    for value in values:
        # torch.compile cannot look up an attribute of a symbolic number.
        if not isinstance(value, int | float) and getattr(value, "requires_grad", False):
            return bool(sys.modules["torch"].is_grad_enabled())
    return False


def refuse_gradient_of_settings(settings: Mapping[str, Any]) -> None:
    for name, value in settings.items():
        items = value.values() if isinstance(value, Mapping) else value
        refuse_gradient(name, *(items if isinstance(value, Mapping | list | tuple) else [value]))


def refuse_gradient(subject: str, *values: object) -> None:
    if needs_gradient(*values):
        raise RuntimeError(
            f"{subject} has no gradient, but a tensor requires one: detach that tensor, or use "
            "torch.no_grad()"
        )
