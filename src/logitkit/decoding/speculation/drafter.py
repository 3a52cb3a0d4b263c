"""What every source of drafts offers."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol


class Proposal(NamedTuple):
    tokens: list[int]
    logits: Sequence[Any] = ()
    """For the ratio rule: a row whose softmax each token was drawn from, unless it was certain."""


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

    def propose(self, count: int) -> Proposal:
        """At most `count` tokens to follow the text."""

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
