"""A Sampler's draw in two halves, since mlx-lm takes a log-softmax between them."""

from typing import Any

from numpy.typing import NDArray

from logitkit.kernels import Rows, report_raw
from logitkit.sampler.sampler import Sampler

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

    def draw(self, logprobs: NDArray[Any]) -> int:
        return self._chain.sample(logprobs, None, None, None, "raise", self.adjusts)

    @property
    def reports_raw(self) -> bool:
        return self._reports_raw

    def report(self, logits: NDArray[Any]) -> None:
        report_raw([self._chain], Rows(logits))
