"""The two callables that mlx-lm takes: a logits processor, and then a sampler."""

from collections.abc import Iterable, Mapping
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from logitkit.integrations.mlx.history import History, Tokens
from logitkit.sampler import Logprobs, Sampler, Settings
from logitkit.sampler.settings import SETTINGS

PASS_BOTH = "pass both, as in generate(..., **for_mlx(...))"
# mlx-lm takes a log-softmax between its processors and its sampler. These settings must act before
# that, since penalties depend on the sign of a logit. Cuts and the draw are the same after it.
_ADJUSTMENTS = (
    *(
        "softcap",
        "vocab_size",
        "logit_bias",
        "mask",
        "processors",
        "banned_sequences",
        "min_tokens",
    ),
    *("repetition_penalty", "frequency_penalty", "presence_penalty"),
    *("dry_multiplier", "no_repeat_ngram_size"),
)


def _is_on(settings: Mapping[str, Any], name: str) -> bool:
    default = SETTINGS[name].default
    return name in settings and (default is None or settings[name] != default)


def as_numpy(array: mx.array) -> NDArray[Any]:
    """A view through the buffer protocol, which gives an address that the CPU can read.

    DLPack does not: on Apple's GPUs it may give a handle to a Metal buffer. NumPy has no bfloat16,
    so that is widened.
    """
    if array.dtype == mx.bfloat16:
        array = array.astype(mx.float32)
    mx.eval(array)
    return np.asarray(array)


class MlxSampler:
    """mlx-lm's `sampler`. `process` is the logits processor that gives it the history."""

    __slots__ = ("_adjustments", "_history", "_keeps_logits", "_reports", "_sampler", "_waiting")

    def __init__(self, seed: int | None, prompt: Iterable[int] | None, settings: Settings) -> None:
        self._sampler = Sampler(seed, "mlx", **settings)
        given = self._sampler.settings
        on = {name for name in _ADJUSTMENTS if _is_on(given, name)}
        order = [stage for stage in given["order"] if stage != "dry"]
        if "repetition_penalty" in on and "penalties" in order[1:]:
            raise ValueError(
                'with repetition_penalty, order must begin with "penalties": '
                "mlx-lm shows the later stages only log-probabilities"
            )
        self._adjustments, self._keeps_logits = (
            on,
            "logprobs" in given and not given.get("final_logprobs"),
        )
        self._history = History(self._sampler, prompt)
        self._reports: list[Logprobs] = []
        # The tokens and the model's row, from `process` until their draw.
        self._waiting: tuple[Tokens, NDArray[Any] | None] | None = None

    @property
    def seed(self) -> int:
        """The seed that repeats the latest generation."""
        return self._sampler.seed

    @property
    def logprobs(self) -> list[Logprobs]:
        """With the `logprobs` setting, a report on each token of the latest generation."""
        return list(self._reports)

    def process(self, tokens: mx.array, logits: mx.array) -> mx.array:
        shown = as_numpy(tokens).copy()
        waiting, self._waiting = self._waiting, None
        if waiting and np.array_equal(waiting[0], shown[:-1]):
            raise RuntimeError(f"logitkit's logits processor ran without its sampler: {PASS_BOTH}")
        self._history.follow(shown)
        del self._reports[self._history.drawn :]
        # Later processors may write to the logits, so a row that is kept is copied.
        raw = as_numpy(logits).copy() if self._keeps_logits else None
        if self._adjustments:
            row = self._sampler.filter_logits(as_numpy(logits), cuts=False)
            adjusted = mx.array(row).reshape(logits.shape)
            # Rounding as mlx-lm does keeps its ties. Capped logits are too close for that.
            logits = adjusted if "softcap" in self._adjustments else adjusted.astype(logits.dtype)
        self._waiting = shown, raw
        return logits

    def __call__(self, logprobs: mx.array) -> mx.array:
        waiting, self._waiting = self._waiting, None
        if waiting is None:
            raise RuntimeError(
                f"logitkit's sampler ran without its logits processor: {PASS_BOTH}. "
                "With input_embeddings, pass the prompt's tokens too"
            )
        if logprobs.size != logprobs.shape[-1]:
            raise ValueError(
                f"the sampler draws for one sequence, got shape {logprobs.shape}: "
                "call for_mlx for each, and pass them to BatchGenerator.insert"
            )
        token = self._sampler.sample_adjusted(as_numpy(logprobs), waiting[1])
        self._history.record(token)
        if (report := self._sampler.logprobs) is not None:
            self._reports.append(report)
        return mx.array([token], mx.uint32)
