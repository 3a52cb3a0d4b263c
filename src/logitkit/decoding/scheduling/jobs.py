"""What the scheduler runs. Samples, drafts, beam searches and scores are each a kind of job."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from logitkit.decoding.scheduling.scheduler import JobScheduler

Reducer = Callable[["JobScheduler", Sequence[Any], Any], Iterable[Any]]
"""Turns the rows of many jobs, in one call, into what each of them advances by."""


@dataclass(eq=False, slots=True)
class TokenSequence:
    """A job sets the first three fields, and may lower `computed` to take tokens back."""

    tokens: list[int]
    prompt_length: int
    outputs: int = 1
    """The job wants a row for so many of the last tokens."""
    computed: int = 0
    """So many of the tokens are in the cache."""
    slot: int | None = None
    """The number of the engine's sequence that holds them."""
    shared: int = 0
    """While it has no slot: the length of the prefix that it waits for."""
    pause: int | None = None
    """Where others wait to fork from it."""
    checkpoint: int | None = None
    """Where a copy is to be kept, since the engine cannot step back there."""
    forgets: bool = False
    """Whether taking tokens back has cost more tokens than that."""

    @property
    def prefill(self) -> int:
        """The tokens that are still to be evaluated without a row."""
        return len(self.tokens) - self.outputs - self.computed


class Job(ABC):
    """It gets the rows of all its `sequences` from one pass, and then sets up the next."""

    sequences: list[TokenSequence]
    width = 1
    """The most sequences that it has at a time."""
    done = False
    error: Exception | None = None

    @property
    def remaining(self) -> int:
        """The most tokens that each sequence may still gain."""
        return 0

    @property
    def reducer(self) -> Reducer | None:
        return None

    def propose(self, scheduler: JobScheduler) -> None:  # noqa: B027
        """Before each pass, a job may add draft tokens, or submit a job that does."""

    @abstractmethod
    def advance(self, rows: Any) -> Iterable[Job] | None:
        """Take the rows, or its reducer's result. Any jobs that it returns are admitted first."""

    def record(self, model: float, sampling: float, batch_size: int) -> None:  # noqa: B027
        """The seconds of a step that evaluated some of its tokens, and the jobs in that step."""

    def stop(self, error: Exception | None = None) -> None:
        """End early. Any thread may call it, and the next step frees the job's sequences."""
        if not self.done:
            self.error, self.done = error, True
