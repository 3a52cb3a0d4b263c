"""The norm before the output matrix."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from logitkit.kernels.head.matrix import Matrix

Norm = Callable[[Any], Any]


@dataclass(frozen=True)
class RootMeanSquare:
    matrix: Matrix
    gain: Any
    eps: float
    offset: float = 0.0

    def parameters(self) -> list[Any]:
        return [self.gain]

    def __call__(self, states: Any) -> Any:
        states = self.matrix.cast(states, self.matrix.wide_dtype)
        square = (states * states).mean(-1)[:, None]
        # A square that overflows must spoil its row, and not make it 0.
        scaled = states * ((square + self.eps) ** -0.5 + square * 0)
        gain = self.matrix.cast(self.gain, self.matrix.wide_dtype)  # Training may have moved it.
        scaled *= gain + self.offset if self.offset else gain
        return scaled


@dataclass(frozen=True)
class Centred:
    """LayerNorm."""

    norm: RootMeanSquare
    shift: Any

    def __call__(self, states: Any) -> Any:
        states = self.norm.matrix.cast(states, self.norm.matrix.wide_dtype)
        return self.norm(states - states.mean(-1)[:, None]) + self.shift


@dataclass(frozen=True)
class UnknownNorm:
    """Stands for a model's norm that could not be found, which must not be left out silently."""

    reason: str

    def __call__(self, states: Any) -> Any:
        raise ValueError(f"{self.reason}: give its final hidden states, with normalized=True")
