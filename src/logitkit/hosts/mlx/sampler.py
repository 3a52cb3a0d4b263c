"""The two callables that mlx-lm takes: a logits processor, and then a sampler."""

from collections.abc import Iterable
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from logitkit.hosts.mlx.history import History, Tokens
from logitkit.sampler import Logprobs
from logitkit.sampler.split import SplitSampler

PASS_BOTH = "pass both, as in generate(..., **for_mlx(...))"


def on_host(array: mx.array) -> NDArray[Any]:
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

    __slots__ = ("__weakref__", "_history", "_reports", "_sampler", "_waiting")

    def __init__(
        self, seed: int | None, prompt: Iterable[int] | None, settings: dict[str, Any]
    ) -> None:
        self._sampler = SplitSampler(seed, settings)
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
        shown = on_host(tokens).copy()
        waiting, self._waiting = self._waiting, None
        if waiting and np.array_equal(waiting[0], shown[:-1]):
            raise RuntimeError(f"logitkit's logits processor ran without its sampler: {PASS_BOTH}")
        self._history.follow(shown)
        del self._reports[self._history.drawn :]
        sampler = self._sampler
        # Later processors may write to the logits, so a row that is kept is copied.
        raw = on_host(logits).copy() if sampler.reports_raw else None
        if sampler.adjusts:
            row = sampler.filter_logits(on_host(logits), cuts=False)
            adjusted = mx.array(row).reshape(logits.shape)
            # Rounding as the host does keeps its ties. Capped logits are too close for that.
            logits = adjusted if sampler.softcaps else adjusted.astype(logits.dtype)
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
        token = self._sampler.draw(on_host(logprobs))
        self._history.record(token)
        if (raw := waiting[1]) is not None:
            self._sampler.report(raw)
        if (report := self._sampler.logprobs) is not None:
            self._reports.append(report)
        return mx.array([token], mx.uint32)
