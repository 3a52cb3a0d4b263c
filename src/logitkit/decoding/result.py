"""What a decoding loop returns."""

from dataclasses import dataclass, field
from typing import Literal

from logitkit.sampler import Logprobs

FinishReason = Literal["end", "stop", "length", "context", "interrupted", "error"]


@dataclass
class Timings:
    """Seconds spent in each part. Time that the reader of a stream takes is in none."""

    prompt: float = 0.0
    decode: float = 0.0
    sampling: float = 0.0


@dataclass(frozen=True)
class Generation:
    """A continuation. `tokens` has every token drawn; `text` omits the end token or stop string.

    With the setting `logprobs`, that field has an entry for each token; else it is empty.
    `method` is "single", or a fusion's mode; `fallbacks` says why any of its members dropped out.
    """

    text: str
    tokens: list[int]
    finish_reason: FinishReason
    seed: int
    prompt_tokens: list[int] = field(repr=False)
    timings: Timings = field(compare=False)
    logprobs: list[Logprobs] = field(repr=False, compare=False)
    models: tuple[str, ...] = field(compare=False)
    method: str = field(compare=False)
    fallbacks: tuple[str, ...]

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
