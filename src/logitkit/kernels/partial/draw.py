"""A seeded draw from a vocabulary that is only ever seen in slices.

With top-k, the slices' k best hold all survivors. Without it, each slice gives its winner, and the
best of those is tested against min-p and top-p. A winner that fails excludes all that rank after
it, so the slices draw again, with the same noise, among the tokens before it. That same round
weighs those tokens, which is the test of top-p.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from logitkit.checks import Errors
from logitkit.kernels import _shards, fresh_seed
from logitkit.kernels.partial import summary
from logitkit.kernels.partial.summary import ID, LIST, RANKED, Partial, RoundQuery, Y, combine

# Bounds the relative error of the ratio of two masses that were summed in float32.
_MASS_ERROR = 5e-5


class Draw:
    """The settings of `sample`, for a batch of this shape. They lie on the host."""

    def __init__(
        self,
        batch: tuple[int, ...],
        *,
        seed: Any = None,
        step: Any = None,
        sequence: Any = None,
        **cuts: Any,
    ) -> None:
        self.cuts = _shards.read_settings(batch, cuts)
        self.cuts["top_k"][(self.cuts["top_p"] == 0) | (self.cuts["temperature"] == 0)] = 1
        self._noise = (seed, step, sequence)
        self._batch = batch
        # The seed of rows that have none. Processes that share a draw must agree on it.
        self.fresh_seed = fresh_seed()

    def decide(
        self, gather: Callable[[RoundQuery], Sequence[Partial]], errors: Errors = "raise"
    ) -> NDArray[np.int64]:
        """The tokens. `gather` gives every slice's `candidates` for a round.

        It is called once, unless a row has top-p or min-p without top-k.
        """
        cuts = self.cuts
        has_k = cuts["top_k"] > 0
        whole = self._run(gather, None, weigh=True)
        refused = whole.refused(errors)
        # Winners are not cut here: a slice whose winner fails may hold the next one.
        uncut = {"top_p": np.where(has_k, cuts["top_p"], 1), "min_p": cuts["min_p"] * has_k}
        winners = self._winners(whole, {**cuts, **uncut})
        untested = ~has_k & ~refused & ((cuts["top_p"] < 1) | (cuts["min_p"] > 0))
        if untested.any():
            with np.errstate(all="ignore"):
                winners = self._test(gather, whole, winners, untested)
        return np.where(refused, -1, winners[..., ID]).astype(np.int64)

    def _test(
        self,
        gather: Callable[[RoundQuery], Sequence[Partial]],
        first: Partial,
        winners: NDArray[np.float64],
        pending: NDArray[np.bool_],
    ) -> NDArray[np.float64]:
        """Replaces the winners that min-p or top-p cut."""
        best, temperature, mass = (
            first.table[..., column] for column in (summary.BEST, summary.TEMPERATURE, summary.MASS)
        )
        top_p, exactly = self.cuts["top_p"], False
        while True:
            weight = np.exp((winners[..., Y] - best) / temperature)
            likely = weight >= self.cuts["min_p"]
            # At most all the other tokens rank before a winner.
            surely_inside = (top_p == 1) | (weight > (1 - top_p + _MASS_ERROR) * mass)
            pending = pending & ~(likely & surely_inside)
            if not pending.any():
                return winners
            whole = self._run(gather, np.where(pending[..., None], winners, -1), weigh=exactly)
            if exactly:
                mass = np.where(pending, whole.table[..., summary.MASS], mass)
            before, share = whole.table[..., summary.MASS_BEFORE], top_p * mass
            too_close = (
                pending & likely & (abs(before - share) < (0 if exactly else _MASS_ERROR) * share)
            )
            inside = (before == 0) | (likely & ~too_close & (before < share))
            pending, exactly = pending & ~inside, bool(too_close.any())
            if (outside := pending & ~too_close).any():
                next_winners = self._winners(whole, {"temperature": self.cuts["temperature"]})
                winners = np.where(outside[..., None], next_winners, winners)

    def _run(
        self, gather: Callable[[RoundQuery], Sequence[Partial]], limits: Any, *, weigh: bool
    ) -> Partial:
        query = RoundQuery(
            self.cuts, self._seeded_noise(), limits, weigh, weigh and limits is not None
        )
        parts = gather(query)
        return combine(parts, sum(part.count for part in parts))

    def _winners(self, whole: Partial, cuts: dict[str, Any]) -> NDArray[np.float64]:
        """(id, y, x) for each row."""
        columns = _shards.sample_listed(
            whole.listed(Y), whole.listed(ID), cuts, self._seeded_noise()
        )
        lists = whole.table[..., LIST:].reshape(columns.size, whole.count, RANKED)
        winners: NDArray[np.float64] = lists[np.arange(columns.size), columns.ravel()]
        return winners.reshape(*self._batch, RANKED)

    def _seeded_noise(self) -> tuple[Any, Any, Any]:
        seed, step, sequence = self._noise
        if seed is not None and not (_is_list(seed) and None in np.array(seed, object)):
            return self._noise
        if seed is None and sequence is None:
            return self.fresh_seed, 0 if step is None else step, None
        seeds = np.array(seed if _is_list(seed) else np.full(self._batch, None), object)
        for row, given in enumerate(seeds.flat):
            seeds.flat[row] = self.fresh_seed + row if given is None else given
        return seeds.tolist(), 0 if seed is None and step is None else step, sequence


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "dtype", None) is np.dtype(object)
