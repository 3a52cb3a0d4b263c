"""What a head is made of."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from logitkit.checks import check_real
from logitkit.kernels.arrays import refuse_gradient
from logitkit.kernels.head.matrix import Matrix, as_matrix
from logitkit.kernels.head.norm import Norm, RootMeanSquare


class Layer(NamedTuple):
    """logits = softcap(scale * (norm(hidden) @ matrix.T + bias)); None leaves a step out."""

    matrix: Matrix
    norm: Norm | None
    bias: Any
    scale: float | None
    softcap: float | None
    suppressed: tuple[int, ...] = ()
    """The tokens that the model must never generate."""

    @np.errstate(all="ignore")  # The kernels name a bad row.
    def prepare(self, hidden: Any, normalized: bool) -> Any:
        """The operand of the product."""
        states = hidden if normalized or self.norm is None else self.norm(hidden)
        return self.matrix.cast(states, self.matrix.dtype)

    @np.errstate(all="ignore")
    def fill(self, states: Any, first: int, out: Any) -> None:
        """The logits from token `first` on, before the softcap, which the kernels apply."""
        bias = None if self.bias is None else self.bias[first : first + out.shape[1]]
        self.matrix.project(states, first, bias, out)
        if self.scale is not None:
            out *= self.scale

    def listed(self, states: NDArray[Any], ids: NDArray[np.int64]) -> NDArray[Any]:
        """[position, k]: the logits of each position's own ids."""
        out: NDArray[Any] = self.matrix.empty(ids.shape, self.matrix.dtype)
        for row, own in enumerate(ids):
            self.of_tokens(own).fill(states[row : row + 1], 0, out[row : row + 1])
        return out

    def parameters(self, normalized: bool) -> list[Any]:
        """What a result may have a gradient for, besides the hidden states."""
        of_norm = [] if normalized else list(getattr(self.norm, "parameters", list)())
        return [self.matrix.parameter, self.bias, *of_norm]

    def of_tokens(self, ids: NDArray[np.int64]) -> "Layer":
        bias = None if self.bias is None else self.bias[ids]
        return self._replace(matrix=self.matrix.of_tokens(ids), bias=bias)


def layer_of_arrays(
    weight: object,
    norm_weight: object,
    eps: float | None,
    norm_offset: float | None,
    bias: object,
    scale: float | None,
    softcap: float | None,
) -> Layer:
    matrix, norm = as_matrix(weight), None
    if norm_weight is not None:
        gain = _vector(matrix, norm_weight, "norm_weight", axis=1)
        offset = _finite("norm_offset", norm_offset) or 0.0
        norm = RootMeanSquare(matrix, gain, positive("eps", eps) or 1e-6, offset)
    elif eps is not None or norm_offset is not None:
        raise ValueError(f"{'norm_offset' if eps is None else 'eps'} needs a norm_weight")
    if bias is not None:
        bias = _vector(matrix, bias, "bias", axis=0)
    return Layer(matrix, norm, bias, positive("scale", scale), positive("softcap", softcap))


def positive(name: str, value: float | None) -> float | None:
    if (number := _finite(name, value)) is not None and number <= 0:
        raise ValueError(f"{name} must be positive, got {value}")
    return number


def _finite(name: str, value: object) -> float | None:
    return None if value is None else check_real(name, value)


def _vector(matrix: Matrix, value: object, name: str, axis: int) -> Any:
    if matrix.parameter is None:
        refuse_gradient(f"a head with a NumPy weight, which copies its {name},", value)
    vector = matrix.accept(value, name)
    if tuple(vector.shape) != (matrix.shape[axis],):
        raise ValueError(
            f"{name} must have shape ({matrix.shape[axis]},) for a weight of shape "
            f"{matrix.shape}, got {tuple(vector.shape)}"
        )
    return vector
