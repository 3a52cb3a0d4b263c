"""A slice of the vocabulary, and the questions that it answers alone."""

from collections.abc import Mapping
from typing import Any

from logitkit.kernels._arrays import to_host
from logitkit.kernels._rows import shard
from logitkit.kernels._shards import summarise
from logitkit.kernels.partial.summary import Partial, RoundQuery


class Slice:
    """Logits whose column i is token `first_id + i`, of `full_width` in all.

    The adjustments are those of the kernels, and count ids in the whole vocabulary.
    """

    def __init__(
        self,
        logits: Any,
        first_id: int,
        full_width: int,
        *,
        softcap: Any = None,
        logit_bias: Mapping[int, float] | Any = None,
        mask: Any = None,
        vocab_size: Any = None,
    ) -> None:
        self._rows = shard(logits, first_id, full_width)
        self._adjustments = {
            "softcap": softcap,
            "logit_bias": logit_bias,
            "mask": mask,
            "vocab_size": vocab_size,
        }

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
        return Partial(to_host(summarise(self._rows, k, weigh, settings, targets, ignore_index)))

    def candidates(self, query: RoundQuery) -> Partial:
        """The slice's tokens that could win this round of a Draw."""
        k = min(int(query.cuts["top_k"].max(initial=1)), self._rows.shape[-1])
        k = k if query.limits is None else 1
        settings = {**query.cuts, **self._adjustments}
        table = summarise(
            self._rows, k, query.weigh, settings, None, 0, query.noise, query.limits, query.exactly
        )
        return Partial(to_host(table))
