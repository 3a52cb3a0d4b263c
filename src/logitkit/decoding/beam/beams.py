"""A beam's path, and the hypothesis that it becomes."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from logitkit.decoding.reply import Answer, ReplyParser
from logitkit.decoding.reply.answer import FinishReason
from logitkit.decoding.request import PreparedRequest
from logitkit.kernels import log_softmax


@dataclass(frozen=True)
class Hypothesis(Answer):
    """One result of a beam search.

    `token_logprobs` are those that the search added up, penalties included; `logprob` is their sum,
    and `score` is that sum after the length penalty. With `history=True`, `logits_history` and
    `logprobs_history` have the model's whole row for each token.
    """

    score: float
    logprob: float
    token_logprobs: list[float] = field(repr=False)
    finish_reason: FinishReason
    logits_history: NDArray[Any] | None = field(repr=False, compare=False)
    logprobs_history: NDArray[Any] | None = field(repr=False, compare=False)


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Path:
    """Beams share their beginnings, and a dropped beam frees what only it held."""

    parent: Path | None
    length: int
    total: float
    token: int
    logprob: float
    logits: NDArray[Any] | None
    parser: ReplyParser  # to find stop strings

    def steps(self) -> list[Path]:
        steps, path = [], self
        while path.parent is not None:
            steps.append(path)
            path = path.parent
        return steps[::-1]


class Finished(NamedTuple):
    score: float
    path: Path
    reason: FinishReason

    def hypothesis(self, request: PreparedRequest, history: bool) -> Hypothesis:
        steps = self.path.steps()
        logits = logprobs = None
        if history:
            rows = [step.logits for step in steps if step.logits is not None]
            logits = (
                np.stack(rows) if rows else np.empty((0, request.engine.vocab_size), np.float32)
            )
            logprobs = log_softmax(logits)
        return Hypothesis(
            **request.reply.read(request.reply.piece(step.token) for step in steps),
            tokens=[step.token for step in steps],
            score=self.score,
            logprob=self.path.total,
            token_logprobs=[step.logprob for step in steps],
            finish_reason=self.reason,
            logits_history=logits,
            logprobs_history=logprobs,
        )
