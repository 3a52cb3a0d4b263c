"""A slice of the vocabulary, and the questions that it answers alone."""

from typing import Any

from logitkit.kernels._rows import shard
from logitkit.kernels._shards import summarise
from logitkit.kernels.partial.summary import Partial, RoundQuery


class Slice:
    """Logits whose column i is token `first_id + i`, of `full_width` in all.

    The adjustments are the kernels' softcap, logit_bias, mask and vocab_size, for the whole row.
    """

    def __init__(self, logits: Any, first_id: int, full_width: int, **adjustments: Any) -> None:
        self._rows, self._adjustments = shard(logits, first_id, full_width), adjustments

    def reduce(
        self,
        *,
        k: int = 0,
        weigh: bool = False,
        targets: Any = None,
        temperature: Any = 1.0,
        ignore_index: int = -100,
    ) -> Partial:
        """The slice's `k` best tokens, its weight if `weigh`, and what nll needs for `targets`.

        `k` may exceed the slice's width. A slice with no token left is no error, and neither is a
        bad row, until the combined result is read. The logits may be overwritten after this.
        """
        weigh = weigh or targets is not None
        settings = {"temperature": temperature, **self._adjustments}
        return Partial(summarise(self._rows, k, weigh, settings, targets, ignore_index))

    def candidates(self, query: RoundQuery) -> Partial:
        """The slice's tokens that could win this round of a Draw."""
        k = min(int(query.cuts["top_k"].max(initial=1)), self._rows.shape[-1])
        k = k if query.limits is None else 1
        settings = {**query.cuts, **self._adjustments}
        return Partial(summarise(self._rows, k, query.weigh, settings, query=query))
