"""A slice of the vocabulary, and the questions that it answers alone."""

from collections.abc import Mapping
from typing import Any

from logitkit.kernels import _native
from logitkit.kernels.partial.device import DeviceSlice
from logitkit.kernels.partial.summary import Heat, Partial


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
        self._rows = _native.shard(logits, first_id, full_width)
        self._adjustments = {
            "softcap": softcap,
            "logit_bias": logit_bias,
            "mask": mask,
            "vocab_size": vocab_size,
        }
        self._device = (
            DeviceSlice(self._rows, int(first_id), int(full_width), self._adjustments)
            if _native.on_device(self._rows)
            else None
        )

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
        if self._device:
            return self._device.reduce(k, weigh, targets, temperature, ignore_index)
        settings = {"temperature": temperature, **self._adjustments}
        return Partial(_native.summarise(self._rows, k, weigh, settings, targets, ignore_index))

    def candidates(self, heat: Heat) -> Partial:
        """The slice's tokens that could win this round of a Draw."""
        k = min(int(heat.cuts["top_k"].max(initial=1)), self._rows.shape[-1])
        k = k if heat.limits is None else 1
        if self._device:
            return self._device.candidates(k, heat)
        settings = {**heat.cuts, **self._adjustments}
        return Partial(
            _native.summarise(
                self._rows, k, heat.weigh, settings, None, 0, heat.noise, heat.limits, heat.exactly
            )
        )
