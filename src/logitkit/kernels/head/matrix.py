"""Output matrices. The product is a library's: BLAS's or torch's."""

import copy
import sys
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from logitkit.kernels import merge
from logitkit.kernels.arrays import is_tensor
from logitkit.kernels.devices import Torch

_FLOATS = ("float16", "bfloat16", "float32", "float64")
# Weights widened at a time: within a core's cache for a few positions, and wide for BLAS for many.
_WIDENED_FOR_FEW, _WIDENED_FOR_MANY, _FEW = 2**17, 2**22, 16


class Matrix(ABC):
    """[token, feature] weights that stay where and as they are. By default, arrays are NumPy's."""

    _weight: Any
    shape: tuple[int, int]
    library: Any = np
    dtype: Any = np.dtype(np.float32)
    """That of the product."""
    parameter: Any = None
    """The weight as autograd knows it, if it is a tensor."""

    @abstractmethod
    def multiply(self, states: Any, first: int, out: Any) -> None:
        """Fill `out`, [position, token], with the logits of the tokens from `first` on."""

    def project(self, states: Any, first: int, bias: Any, out: Any) -> None:
        self.multiply(states, first, out)
        if bias is not None:
            out += self.cast(bias, self.dtype)

    def of_tokens(self, ids: NDArray[np.int64]) -> "Matrix":
        """A copy of these rows."""
        chosen = copy.copy(self)
        chosen._weight, chosen.shape = self._weight[ids], (len(ids), self.shape[1])
        return chosen

    def accept(self, value: Any, name: str) -> Any:
        """Floats, as an array of this matrix's library in the same place."""
        if is_tensor(value):
            if value.device.type != "cpu":
                raise ValueError(f"{name} is on {value.device}, but the weight is on the CPU")
            value = Torch.to_host(value)
        return _numpy_floats(value, name)

    def cast(self, array: Any, dtype: Any) -> Any:
        return np.ascontiguousarray(array, dtype)

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Any:
        return np.empty(shape, dtype)

    @property
    def wide_dtype(self) -> Any:
        """That of the norm, and of logits that are handed out."""
        return self.dtype if self.dtype.itemsize > 4 else self.library.float32


class NumPyMatrix(Matrix):
    def __init__(self, weight: object) -> None:
        self._weight = _numpy_floats(weight, "weight")
        self.shape = _matrix_shape(self._weight)
        self.dtype = np.dtype(np.float64 if self._weight.itemsize > 4 else np.float32)

    def multiply(self, states: NDArray[Any], first: int, out: NDArray[Any]) -> None:
        weight = self._weight[first : first + out.shape[1]]
        if weight.dtype == self.dtype:
            np.matmul(states, weight.T, out=out)
            return
        size = _WIDENED_FOR_FEW if len(states) <= _FEW else _WIDENED_FOR_MANY
        step = min(max(size // self.shape[1], 1), len(weight))
        room = np.empty((step, self.shape[1]), self.dtype)
        for start in range(0, len(weight), step):
            part = weight[start : start + step]
            wide = merge([part], out=room[: len(part)], errors="mark")  # NumPy's cast is scalar.
            np.matmul(states, wide.T, out=out[:, start : start + step])


class TorchMatrix(Matrix):
    """The product has the weight's dtype, as a model's own logits do."""

    def __init__(self, weight: Any) -> None:
        self.library = sys.modules["torch"]
        if weight.device.type not in ("cpu", "cuda") or weight.layout != self.library.strided:
            raise ValueError(
                f"weight must be dense, on the CPU or CUDA, got {weight.layout} on {weight.device}"
            )
        self._weight = self.parameter = _check_floats(weight, "weight")
        self.shape, self.dtype = _matrix_shape(weight), weight.dtype

    def multiply(self, states: Any, first: int, out: Any) -> None:
        self.library.mm(states, self._columns(first, out), out=out)

    def project(self, states: Any, first: int, bias: Any, out: Any) -> None:
        states = states.detach() if states.requires_grad else states
        if bias is None:
            self.multiply(states, first, out)
        else:  # One rounding, as in a model's own layer.
            bias = self.cast(bias.detach(), self.dtype)
            self.library.addmm(bias, states, self._columns(first, out), out=out)

    def _columns(self, first: int, out: Any) -> Any:
        count, weight = out.shape[1], self._weight.detach()  # Training may replace its data.
        return (weight if count == self.shape[0] else weight[first : first + count]).T

    def accept(self, value: Any, name: str) -> Any:
        if not is_tensor(value):
            array = _numpy_floats(value, name)
            value = self.library.from_numpy(array.astype(f"f{max(array.itemsize, 4)}"))
        if value.device != self._weight.device:
            raise ValueError(
                f"{name} is on {value.device}, but the weight is on {self._weight.device}"
            )
        return _check_floats(value, name)

    def cast(self, array: Any, dtype: Any) -> Any:
        return array if array.dtype == dtype else array.to(dtype)

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Any:
        return self._weight.new_empty(shape, dtype=dtype)


def as_matrix(weight: object) -> Matrix:
    return TorchMatrix(weight) if is_tensor(weight) else NumPyMatrix(weight)


def _numpy_floats(value: object, name: str) -> NDArray[Any]:
    if isinstance(value, np.ma.MaskedArray) or not isinstance(value, np.ndarray | list | tuple):
        raise TypeError(
            f"{name} must be a NumPy array or a torch tensor, got {type(value).__name__}"
        )
    array: NDArray[Any] = _check_floats(np.asarray(value), name)
    return array


def _check_floats(array: Any, name: str) -> Any:
    if str(array.dtype).removeprefix("torch.") not in _FLOATS:
        raise TypeError(f"{name} must hold one of {', '.join(_FLOATS)}, got {array.dtype}")
    return array


def _matrix_shape(weight: Any) -> tuple[int, int]:
    if weight.ndim != 2 or 0 in weight.shape:
        raise ValueError(f"weight must have shape (tokens, hidden size), got {tuple(weight.shape)}")
    return weight.shape[0], weight.shape[1]
