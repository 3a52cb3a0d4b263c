"""A Sampler's draw in two halves, since mlx-lm takes a log-softmax between them."""

from typing import Any

from numpy.typing import NDArray

from logitkit.kernels import Rows, filter_logits, report_raw
from logitkit.sampler import Sampler
from logitkit.sampler.constraint import Row

# The settings of the first half, and their values when off.
ADJUSTMENTS = {
    "softcap": None,
    "vocab_size": None,
    "logit_bias": None,
    "mask": None,
    "repetition_penalty": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "dry_multiplier": 0,
    "no_repeat_ngram_size": 0,
    "banned_sequences": None,
    "min_tokens": 0,
}


class SplitSampler(Sampler):
    """Penalties depend on the sign of the logits. Cuts and the draw are the same after a shift."""

    def __init__(self, seed: int | None, settings: dict[str, Any]) -> None:
        super().__init__(seed, "mlx", **settings)
        on = {
            name
            for name, off in ADJUSTMENTS.items()
            if name in self._settings and (off is None or self._settings[name] != off)
        }
        order = [stage for stage in self._settings["order"] if stage != "dry"]
        if "repetition_penalty" in on and "penalties" in order[1:]:
            raise ValueError(
                'with repetition_penalty, order must begin with "penalties": '
                "mlx-lm shows the later stages only log-probabilities"
            )
        self.adjusts = bool(on or self._processors)
        self.softcaps = "softcap" in on

    def adjust(self, logits: NDArray[Any]) -> Any:
        """The row after the biases, bans, leading penalties and processors."""
        row = Row(self._chain, Rows(logits), logits.shape[-1], None, adjusted=False)
        return filter_logits(self._process(row, None))

    def draw(self, logprobs: NDArray[Any]) -> int:
        return self._chain.sample(logprobs, None, None, None, "raise", self.adjusts)

    @property
    def reports_raw(self) -> bool:
        return self._reports_raw

    def report(self, logits: NDArray[Any]) -> None:
        report_raw([self._chain], Rows(logits))
