"""The job that scores one text, window by window."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate, pairwise

import numpy as np

from logitkit.decoding.scheduling import Job, JobScheduler, Reducer, TokenSequence
from logitkit.decoding.scoring.accumulator import Accumulator
from logitkit.decoding.scoring.reports import Outputs, Reports, report
from logitkit.decoding.scoring.result import Ids
from logitkit.decoding.scoring.windows import Window, even_chunks
from logitkit.kernels import LogitsError, Rows


class ScoreJob(Job):
    """`bos` replaces each window's first tokens if the text has it. A pass gives `rows` at most."""

    def __init__(
        self, accumulator: Accumulator, windows: Sequence[Window], bos: list[int], rows: int
    ) -> None:
        self.accumulator = accumulator
        self.count = sum(window.end - window.first for window in windows)
        """How many of its tokens get a score."""
        self._uncounted = 0
        self._windows, self._bos, self._rows = windows, bos, rows
        self._chunks: Iterator[tuple[TokenSequence, range, int]] | None = None

    def start(self, *, shares_first_row: bool = False) -> ScoreJob:
        """Call it just before submitting: a waiting job then holds no list of tokens."""
        self._chunks = _chunks(
            self.accumulator, self._windows, self._bos, self._rows, shares_first_row
        )
        self._next_chunk()
        return self

    @property
    def follows_whole_context(self) -> bool:
        """Whether its first token is scored after all of a context that is more than a BOS."""
        length = len(self.accumulator.tokenized.context)
        return length > 1 and any(each[:2] == (0, length) for each in self._windows[:1])

    def take_count(self) -> int:
        """The tokens scored since the last call."""
        count, self._uncounted = self._uncounted, 0
        return count

    @property
    def remaining(self) -> int:
        return self._remaining

    @property
    def reducer(self) -> Reducer:
        return report_together

    def advance(self, rows: Rows | Outputs | Reports) -> None:
        if not isinstance(rows, Reports):
            try:
                rows = report(self.accumulator.engines, rows, self._targets, self.accumulator.kept)
            except LogitsError as error:
                raise LogitsError(self._positions[error.row], error.cause) from None
        self.accumulator.add(self._positions, rows)
        self._uncounted += len(self._positions)
        self._next_chunk()

    @property
    def _targets(self) -> Ids:
        return self.accumulator.tokenized.text[self._positions.start : self._positions.stop]

    def _next_chunk(self) -> None:
        if self._chunks and (chunk := next(self._chunks, None)):
            sequence, self._positions, self._remaining = chunk
            self.sequences = [sequence]
        else:
            self.done = True


def _chunks(
    accumulator: Accumulator, windows: Sequence[Window], bos: list[int], rows: int, lone_first: bool
) -> Iterator[tuple[TokenSequence, range, int]]:
    """For each pass: its sequence, the positions that it scores, and the window's tokens left."""
    tokenized = accumulator.tokenized
    has_bos = tokenized.cut(0, len(bos)) == bos
    for start, first, end in windows:
        tokens = tokenized.cut(start, end - 1)  # The last token's row would predict nothing.
        if has_bos:  # A model that wants one is lost without it.
            tokens[: len(bos)] = bos[: len(tokens)]
        sequence, shift = TokenSequence([], first - start), len(tokenized.context)
        lone = [(first, first + 1)] if lone_first and start == 0 else []
        for low, high in (*lone, *even_chunks(first + len(lone), end, rows)):
            sequence.tokens += tokens[len(sequence.tokens) : high - start - 1]
            sequence.outputs = high - low
            yield sequence, range(low - shift, high - shift), end - high


def report_together(
    scheduler: JobScheduler, jobs: Sequence[ScoreJob], rows: Rows | Outputs
) -> list[Rows | Outputs | Reports]:
    """One call for all, so a head's weights are read once. If it fails, each job tries alone."""
    targets, first = [job._targets for job in jobs], jobs[0].accumulator
    found: Rows | Outputs | Reports = rows
    if all(job.accumulator.kept == first.kept for job in jobs):
        with suppress(Exception):
            found = report(first.engines, rows, np.concatenate(targets), first.kept)
    return [found[low:high] for low, high in pairwise(accumulate(map(len, targets), initial=0))]
