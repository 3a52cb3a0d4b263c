"""The two-sample test of one position's tokens."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from logitkit.decoding.gate.chi_square import quantile

CONFIDENCE = 0.999
POOL_BELOW = 10
COARSEST_RESOLUTION = 0.25
ENDED = -1  # Counted as a token, so that texts that end too early or too late show.


@dataclass(frozen=True)
class Position:
    """How the arms' tokens compare at one position, counted from 1.

    `total_variation` and `support` are of the tokens before pooling, and `pooled` is the share of
    draws in the pooled cell. `resolution` is the total variation between cells that fails about
    every other run, however it is spread. With one cell, it and `bound` are None.
    """

    position: int
    statistic: float
    degrees_of_freedom: int
    bound: float | None
    total_variation: float
    support: int
    pooled: float
    resolution: float | None

    @property
    def failed(self) -> bool:
        return self.bound is not None and self.statistic > self.bound

    @property
    def has_power(self) -> bool:
        # No more can move between cells than lies outside the pooled one.
        most = min(COARSEST_RESOLUTION, 1 - self.pooled)
        return self.resolution is not None and self.resolution <= most


def token_at(text: Sequence[int], index: int) -> int:
    return text[index] if index < len(text) else ENDED


def compare(position: int, plain: Counter[int], drafted: Counter[int]) -> Position:
    """Both arms hold the same number of draws."""
    draws = plain.total()
    pairs = [(plain[token], drafted[token]) for token in plain | drafted]
    cells = [pair for pair in pairs if sum(pair) >= POOL_BELOW]
    rare = [pair for pair in pairs if sum(pair) < POOL_BELOW]
    if rare:
        cells.append((sum(a for a, _ in rare), sum(b for _, b in rare)))
    degrees = len(cells) - 1
    bound = quantile(CONFIDENCE, degrees) if degrees else None
    return Position(
        position=position,
        statistic=math.fsum((a - b) ** 2 / (a + b) for a, b in cells),
        degrees_of_freedom=degrees,
        bound=bound,
        total_variation=sum(abs(a - b) for a, b in pairs) / (2 * draws),
        support=len(pairs),
        pooled=sum(map(sum, rare)) / (2 * draws),
        # A total variation of t adds at least 2 * draws * t^2 to the statistic (Cauchy-Schwarz).
        resolution=None if bound is None else math.sqrt((bound - degrees) / (2 * draws)),
    )
