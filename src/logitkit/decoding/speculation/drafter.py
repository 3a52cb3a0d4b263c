"""What every source of drafts offers."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from logitkit.decoding.scheduling import JobScheduler, TokenSequence


class Proposal:
    """The guesses of one round. Each goes straight to the target's sequence, and gets a row."""

    def __init__(self, target: TokenSequence) -> None:
        self._target = target
        self.tokens: list[int] = []
        self.logits: list[Any] = []
        """For the ratio rule: the row that each token was drawn from, unless it was certain."""
        self.seconds = 0.0
        self.error: Exception | None = None

    def add(self, token: int) -> None:
        self.tokens.append(token)
        self._target.tokens.append(token)
        self._target.outputs += 1


class Drafter(Protocol):
    @property
    def step_cost(self) -> float:
        """What a guess is expected to cost, in single steps of the target."""

    @property
    def backlog(self) -> int:
        """How many tokens it must read before it can guess."""

    @property
    def replay(self) -> int:
        """How many tokens it must read again after a miss."""

    def chances(self) -> Iterator[float]:
        """For each token that it could guess: the chance of a hit, after hits on all before."""

    def propose(self, count: int, proposal: Proposal, scheduler: JobScheduler) -> None:
        """Add at most `count` tokens to follow the text, before the scheduler's next pass."""

    def advance(self, tokens: Sequence[int]) -> None:
        """The text has grown by these. The last proposal, if any, is forgotten."""


class HitRate:
    """A running share of hits, in which old guesses count less and less."""

    _PRIOR_WEIGHT = 4
    _MEMORY = 0.98

    def __init__(self, prior: float) -> None:
        self._prior = prior
        self._hits = self._guesses = 0.0

    @property
    def value(self) -> float:
        weight = self._PRIOR_WEIGHT
        return (self._hits + weight * self._prior) / (self._guesses + weight)

    def add(self, hit: bool) -> None:
        self.age()
        self._hits += hit
        self._guesses += 1

    def age(self) -> None:
        self._hits *= self._MEMORY
        self._guesses *= self._MEMORY
