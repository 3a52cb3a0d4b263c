"""Drafts from another model."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import repeat
from typing import Any

import numpy as np

from logitkit.decoding.arrays import read_token, widened
from logitkit.decoding.request import PreparedRequest
from logitkit.decoding.scheduling import Job, JobScheduler, TokenSequence
from logitkit.decoding.speculation.drafter import HitRate, Proposal
from logitkit.engine import Engine
from logitkit.kernels import LogitsError, Rows, fold_prompt, merge, sample
from logitkit.kernels.arrays import library_of
from logitkit.sampler import Sampler
from logitkit.sampler.settings import SETTINGS, Works
from logitkit.sampler.verification import Rule

_PRIOR_HIT_RATE = 0.75


class ModelDrafter:
    """A Drafter. It draws with a copy of the target's sampler, and runs only when it is asked."""

    def __init__(
        self, engine: Engine, request: PreparedRequest, sampler: Sampler, rule: Rule
    ) -> None:
        self.step_cost = engine.size / request.engine.size
        self._engine, self._request = engine, request
        self._width = request.engine.vocab_size
        settings = _drafter_settings(sampler.settings, self._width)
        self._sampler = Sampler(sampler.seed, **settings)
        self._sampler.reset(request.prompt)
        self._temperature = float(settings.get("temperature", 1))
        self._gives_logits = rule == "ratio" and self._temperature > 0
        self._noise: dict[str, Any] = {
            "seed": fold_prompt(
                sampler.seed, () if settings.get("shared_noise") else request.prompt
            ),
            "sequence": settings.get("sequence"),
        }
        self._prompt = self._readable(request.prompt)
        self._text = list(self._prompt)
        self._scheduler: JobScheduler | None = None
        self._evaluated = 0
        self._draft: list[int] = []
        self._rate = HitRate(_PRIOR_HIT_RATE)

    @property
    def backlog(self) -> int:
        return len(self._text) - 1 - self._evaluated

    @property
    def replay(self) -> int:
        return len(self._text) if self._scheduler and self._scheduler.forgets else 0

    def chances(self) -> Iterator[float]:
        return repeat(self._rate.value, self._room)

    def propose(self, count: int, proposal: Proposal, scheduler: JobScheduler) -> None:
        if count := min(count, self._room):
            self._scheduler = scheduler.drafter(self._engine)
            sequence = TokenSequence(self._text, len(self._prompt))
            self._scheduler.submit(_Round(self, sequence, count, proposal))

    def guess(self, row: Rows, proposal: Proposal) -> bool:
        """Add a token from the row after the text, and say whether another may follow."""
        self._evaluated = len(self._text)
        try:
            token = self._draw(self._fitted(row), proposal.logits)
        except LogitsError:
            return False  # Whether the text can go on is for the target to say.
        self._draft.append(token)
        self._text.append(token)
        proposal.add(token)
        return not self._request.is_stop_token(token)

    def advance(self, tokens: Sequence[int]) -> None:
        hits = 0
        for guess, token in zip(self._draft, tokens, strict=False):
            self._rate.add(guess == token)
            hits += guess == token
        if not self._draft:
            self._rate.age()  # A drafter that lost earlier gets another try in time.
        misses = len(self._draft) - hits
        self._sampler.rewind(misses)
        del self._text[len(self._text) - misses :]
        for token in tokens[hits:]:
            self._sampler.accept(token)
        self._text += self._readable(tokens[hits:])
        self._draft = []
        self._evaluated = min(self._evaluated, len(self._text) - 1)

    @property
    def _room(self) -> int:
        return max(self._engine.context_length - len(self._text) + 1, 0)

    def _readable(self, tokens: Sequence[int]) -> list[int]:
        """The target's extra padding is unknown here. Any stand-in only costs a few hits."""
        return [token if token < self._engine.vocab_size else 0 for token in tokens]

    def _fitted(self, row: Rows) -> Rows:
        """The row with just the target's tokens, of which only those that both know are finite."""
        if row.shape[-1] == row.vocab_size == self._engine.vocab_size == self._width:
            return row
        known = min(self._width, self._engine.vocab_size)
        return Rows(widened(merge([row], errors="mark")[:known], self._width))

    def _draw(self, row: Rows, logits: list[Any]) -> int:
        """For the ratio rule, from a row that is written out: the ratio is to exactly that row."""
        if not self._gives_logits:
            return read_token(self._sampler.sample(row))
        library = library_of(kept := self._sampler.filter_logits(row))
        kept = library.asarray(kept, dtype=library.float64)
        with np.errstate(over="ignore"):
            scaled = (kept - kept.max()) / self._temperature
        token = read_token(sample(scaled, step=len(self._text) - len(self._prompt), **self._noise))
        self._sampler.accept(token)
        logits.append(scaled)
        return token


class _Round(Job):
    """The guesses of one round. Between rounds, the prefix cache keeps the drafter's tokens."""

    def __init__(
        self, drafter: ModelDrafter, sequence: TokenSequence, count: int, proposal: Proposal
    ) -> None:
        self.sequences = [sequence]
        self._drafter, self._count, self._proposal = drafter, count, proposal

    @property
    def remaining(self) -> int:
        return self._count - len(self._proposal.tokens)

    def advance(self, rows: Rows) -> None:
        self.done = not (self._drafter.guess(rows[0], self._proposal) and self.remaining)

    def record(self, model: float, sampling: float, batch_size: int) -> None:
        self._proposal.seconds += model + sampling

    def stop(self, error: Exception | None = None) -> None:
        super().stop(error)
        self._proposal.error = error


def _drafter_settings(settings: Mapping[str, Any], width: int) -> dict[str, Any]:
    """The target's settings that a drafter can follow, for rows without the target's padding."""
    other = {name: each for name, each in settings.items() if Works.DRAFTS in SETTINGS[name].works}
    if "vocab_size" in other:
        other["vocab_size"] = min(other["vocab_size"], width)
    if (mask := other.get("mask")) is not None:
        other["mask"] = mask[..., : width if mask.dtype == bool else -(-width // 32)]
    return other
