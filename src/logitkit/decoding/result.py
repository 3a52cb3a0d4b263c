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
        return self.tokens / max(self.target_calls, 1)


@dataclass(frozen=True)
class Generation(Answer):
    """A continuation. `tokens` has every token drawn; `text` omits the end token or stop string.

    With the setting `logprobs`, that field has an entry for each token; else it is empty.
    With `max_support`, `support` has the ids that each token was drawn among.
    With `explain`, `explanations` has one for each token, or None if the token was forced.
    `method` is "single", or a fusion's mode; `fallbacks` says why any of its members dropped out.
    `why_eager` says why a model on a GPU ran without CUDA graphs.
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
