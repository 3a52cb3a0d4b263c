"""What `score` returns, and the figures that sum it up."""

import math
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int64]
Values = NDArray[np.float64]


@dataclass(frozen=True)
class Moments:
    """All that the figures need from per-token values, so that those of many texts add up."""

    count: int = 0
    total: float = 0.0
    squares: float = 0.0

    @classmethod
    def of(cls, values: Values | NDArray[np.bool_]) -> Self:
        return cls(len(values), float(values.sum()), float((values * values).sum()))

    def __add__(self, other: Self) -> Self:
        return type(self)(
            self.count + other.count, self.total + other.total, self.squares + other.squares
        )

    @property
    def mean(self) -> float:
        return self.total / self.count if self.count else math.nan

    @property
    def error(self) -> float:
        """The mean's standard error."""
        if self.count < 2 or not math.isfinite(self.squares):
            return math.nan
        return math.sqrt(max(self.squares / self.count - self.mean**2, 0.0) / (self.count - 1))


def perplexity(nll: Moments) -> float:
    with np.errstate(over="ignore"):
        return float(np.exp(nll.mean))


def perplexity_error(nll: Moments) -> float:
    return perplexity(nll) * nll.error


def bits_per_byte(nll: Moments, byte_count: int) -> float:
    return nll.total / math.log(2) / byte_count if byte_count else math.nan


@dataclass(frozen=True, eq=False, repr=False)
class Score:
    """What `score` returns for one text. Each array has an entry for each scored token.

    Attributes:
        tokens, positions: The scored tokens, and their indices in `text_tokens`, which has all of
            the text's.
        nll: The negative log-probability, in nats.
        ranks: The token's rank, from 1. Ties go to the lower id, and a token that a fusion rules
            out has -1.
        greedy: The token of rank 1.
        top_ids, top_logprobs: The `top` best tokens, best first, padded with -1 and -inf.
        byte_count: The UTF-8 bytes of the scored tokens.
        window, stride: Those that were used.
        fallbacks: Why any members of a fusion dropped out.
        comparison: With `against`: `kl` and `agrees` for each token, `mean_kl`, `mean_kl_error`,
            `top1_agreement`, and the `reference`'s own Score.
        error: Why the text failed, under `errors="mark"`.
    """

    tokens: Ids
    positions: Ids
    nll: Values
    ranks: Ids
    greedy: Ids
    top_ids: Ids
    top_logprobs: Values
    text_tokens: Ids
    byte_count: int
    window: int
    stride: int
    fallbacks: tuple[str, ...]
    comparison: "Comparison | None" = None
    error: Exception | None = None

    @property
    def logprob(self) -> float:
        """Of all scored tokens together. NaN if the text failed, so that it cannot rank first."""
        return math.nan if self.error else 0.0 - float(self.nll.sum())

    @property
    def perplexity(self) -> float:
        """exp of the mean NLL."""
        return perplexity(Moments.of(self.nll))

    @property
    def perplexity_error(self) -> float:
        """The standard error, were the tokens independent. NaN for a single token."""
        return perplexity_error(Moments.of(self.nll))

    @property
    def bits_per_byte(self) -> float:
        """Unlike the perplexity, this compares across tokenizers."""
        return bits_per_byte(Moments.of(self.nll), self.byte_count)

    def __repr__(self) -> str:
        return (
            f"<Score of {len(self.tokens)} tokens: perplexity {self.perplexity:.4g} "
            f"+/- {self.perplexity_error:.2g}, {self.bits_per_byte:.4g} bits a byte>"
        )


@dataclass(frozen=True, eq=False)
class Comparison:
    """A model against a reference, at each scored token. `kl` is KL(reference || model) in nats."""

    reference: Score
    kl: Values = field(repr=False)
    agrees: NDArray[np.bool_] = field(repr=False)

    @property
    def mean_kl(self) -> float:
        return Moments.of(self.kl).mean

    @property
    def mean_kl_error(self) -> float:
        return Moments.of(self.kl).error

    @property
    def top1_agreement(self) -> float:
        """The share of positions at which both have the same greedy token."""
        return Moments.of(self.agrees).mean
