"""What generation returns."""

from dataclasses import dataclass, field
from typing import Self

from logitkit.decoding.reply.answer import Answer, FinishReason
from logitkit.sampler import Explanation, Logprobs


@dataclass
class Timings:
    """Seconds of the steps that a text took part in. Its wait in the queue is in none."""

    prompt: float = 0.0
    decode: float = 0.0
    sampling: float = 0.0


@dataclass(frozen=True)
class Drafting:
    """How the drafts of one text fared.

    `rejections` counts the rounds that ended in a miss, and `target_calls` all rounds, drafted or
    not. `identical` says whether the text is promised to be that of plain sampling.
    """

    identical: bool
    proposed: int = 0
    accepted: int = 0
    rejections: int = 0
    target_calls: int = 0
    tokens: int = 0

    @property
    def acceptance(self) -> float:
        """The share of proposed tokens that were accepted; 0 if none was proposed."""
        return self.accepted / max(self.proposed, 1)

    @property
    def tokens_per_call(self) -> float:
        """The mean number of tokens that a pass of the target gave."""
        return self.tokens / max(self.target_calls, 1)


@dataclass(frozen=True)
class Generation(Answer):
    """What `generate` returns for one text.

    Attributes:
        text: The continuation, without special tokens, the end token or the stop string. Bytes that
            form no character become U+FFFD.
        tokens: Every token, including the one that ended the text.
        reasoning, tool_calls: The thought and the calls in a chat's reply.
        finish_reason: "end", "stop", "length", "context", "interrupted" or "error".
        error: The exception, if the finish reason is "error".
        seed: The seed that repeats this run.
        prompt_tokens: The prompt's ids.
        timings: The seconds in `.prompt`, `.decode` and `.sampling`.
        logprobs: With the setting `logprobs`, a report for each token; else empty.
        support: With `max_support`, the ids that each token was drawn among.
        explanations: With `explain`, one for each token, or None if the token was forced.
        models, method: The names of the models; and "single", or a fusion's mode.
        fallbacks: Why any members of a fusion dropped out.
        drafting: With a `draft`, how it fared.
        why_eager: Why a model on a GPU ran without CUDA graphs.
    """

    finish_reason: FinishReason
    seed: int
    prompt_tokens: list[int] = field(repr=False)
    timings: Timings = field(compare=False)
    logprobs: list[Logprobs] = field(repr=False, compare=False)
    models: tuple[str, ...] = field(compare=False)
    method: str = field(compare=False)
    fallbacks: tuple[str, ...]
    drafting: Drafting | None = field(default=None, compare=False)
    error: Exception | None = field(default=None, compare=False)
    why_eager: str | None = field(default=None, compare=False)
    support: list[list[int]] = field(default_factory=list, repr=False, compare=False)
    explanations: list[Explanation | None] = field(default_factory=list, repr=False, compare=False)

    @classmethod
    def without_text(cls, model: str, error: Exception | None) -> Self:
        """For a prompt of a batch that was refused, or whose turn never came."""
        reason: FinishReason = "error" if error else "interrupted"
        return cls("", [], reason, 0, [], Timings(), [], (model,), "single", (), error=error)

    @property
    def latency(self) -> float:
        """Seconds from the prompt to the last token."""
        return self.timings.prompt + self.timings.decode + self.timings.sampling

    @property
    def tokens_per_second(self) -> float:
        """The rate after the first token, which comes from the prompt's pass; 0 if none came."""
        if len(self.tokens) < 2:
            return 0.0
        return (len(self.tokens) - 1) / (self.timings.decode + self.timings.sampling)
