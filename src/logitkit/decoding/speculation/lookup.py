"""Drafts that copy what followed the text's last tokens before."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import count, cycle, islice

from logitkit.decoding.scheduling import JobScheduler
from logitkit.decoding.speculation.drafter import HitRate, Proposal

_NGRAM_SIZES = (6, 3, 2, 1)
# From each length of a match on, how often its next token is taken to repeat too.
_PRIORS = {1: 0.1, 2: 0.25, 3: 0.4, 4: 0.55, 6: 0.75, 10: 0.85, 16: 0.95}
_MATCH_LENGTHS = list(_PRIORS)


class Lookup:
    """A Drafter. It guesses at every token, drafted or not, so it learns its hit rates for free."""

    step_cost = 0.0
    backlog = replay = 0

    def __init__(self, prompt: Sequence[int]) -> None:
        self._text: list[int] = []
        self._after: dict[tuple[int, ...], int] = {}
        self._source = self._matched = 0
        self._rates = [HitRate(prior) for prior in _PRIORS.values()]
        for token in prompt:
            self._append(token)
        self._search()

    def chances(self) -> Iterator[float]:
        lengths = count(self._matched) if self._matched else ()
        return (self._rate(length).value for length in lengths)

    def propose(self, count: int, proposal: Proposal, scheduler: JobScheduler) -> None:
        # A copy that runs into its own start repeats itself.
        copied = self._text[self._source : self._source + count] if self._matched else []
        for token in islice(cycle(copied), count):
            proposal.add(token)

    def advance(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            hit = bool(self._matched) and token == self._text[self._source]
            if self._matched:
                self._rate(self._matched).add(hit)
            self._source, self._matched = (self._source + 1, self._matched + 1) if hit else (0, 0)
            self._append(token)
            self._search()

    def _rate(self, matched: int) -> HitRate:
        return self._rates[bisect_right(_MATCH_LENGTHS, matched) - 1]

    def _append(self, token: int) -> None:
        for size in _NGRAM_SIZES:
            self._after[tuple(self._text[-size:])] = len(self._text)
        self._text.append(token)

    def _search(self) -> None:
        """Move to the latest place where the text's end came before, if that match is longer."""
        text = self._text
        for size in _NGRAM_SIZES:
            if size > self._matched and (source := self._after.get(tuple(text[-size:]))):
                matched, most = 0, min(source, _MATCH_LENGTHS[-1])
                while matched < most and text[source - 1 - matched] == text[-1 - matched]:
                    matched += 1
                self._source, self._matched = source, matched
                return
