"""From the members' logits to one set of Rows."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Literal, NamedTuple, Self, cast

from logitkit.kernels import Rows, filter_logits, merge
from logitkit.kernels.bias import with_bans

DEFAULT_PLAUSIBILITY = 0.1


class Merger(NamedTuple):
    weights: tuple[float, ...]
    mode: Literal["logits", "probs"]
    plausibility: float

    @classmethod
    def checked(
        cls, count: int, weights: Sequence[float] | None, mode: str, plausibility: float | None
    ) -> Self:
        """The kernels are the judges, on rows of one token."""
        rows, kind = [[0.0]] * count, cast(Literal["logits", "probs"], mode)
        if isinstance(weights, Sequence) and len(weights) != count:
            raise ValueError(f"weights must have one value per model ({count}), got {len(weights)}")
        merge(rows, weights, kind)
        given = (1.0,) * count if weights is None else tuple(map(float, weights))
        if plausibility is None:
            plausibility = DEFAULT_PLAUSIBILITY if min(given) < 0 else 0.0
        return cls(given, kind, Rows.merged(rows, plausibility=plausibility).plausibility)

    def needs(self, index: int) -> bool:
        return bool(self.weights[index] or (index == 0 and self.plausibility))

    def can_go_on_with(self, indices: Sequence[int]) -> bool:
        """What is left must favour likely tokens: a negative model alone prefers the worst."""
        return math.fsum(self.weights[index] for index in indices) > 0

    def merge(
        self, parts: Mapping[int, Rows], vocab_size: int, suppressed: Collection[int]
    ) -> Rows:
        """`parts` are the rows of the members that work, by their index."""
        weights = [self.weights[index] for index in parts]
        if min(self.weights) < 0 and len(parts) < sum(map(self.needs, range(len(self.weights)))):
            # Such weights are used as given, so the rest are scaled to the sum that all had.
            scale = max(math.fsum(self.weights), 0) / math.fsum(weights) or 1
            weights = [weight * scale for weight in weights]
        rows = [_stored(part) for part in parts.values()]
        if self.plausibility and suppressed:  # A token that is never drawn must not set the bar.
            bans = with_bans(None, suppressed)
            rows[0] = Rows(filter_logits(rows[0], logit_bias=bans, errors="mark"))
        if self.mode == "probs":
            trimmed = [Rows.merged([part], vocab_size=vocab_size) for part in rows]
            # A bad row must reach the kernel that reads it, as it does in the other mode.
            mixture = merge(trimmed, weights, "probs", errors="mark")
            rows, weights = [rows[0], Rows(mixture)], [0, 1]
        return Rows.merged(rows, weights, vocab_size=vocab_size, plausibility=self.plausibility)


def _stored(rows: Rows) -> Rows:
    """A member that is itself a fusion has its rows written out."""
    if rows.weights == (1,) and not rows.plausibility:
        return rows
    return Rows(merge([rows], errors="mark"))
