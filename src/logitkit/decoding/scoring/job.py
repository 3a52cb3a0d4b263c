"""The job that scores one text, window by window."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate, pairwise

import numpy as np

from logitkit.decoding.scheduling import Job, JobScheduler, Reducer, TokenSequence
from logitkit.decoding.scoring.accumulator import Accumulator
from logitkit.decoding.scoring.reports import Outputs, Reports, report
from logitkit.decoding.scoring.result import Ids
from logitkit.decoding.scoring.windows import Window, even_chunks
from logitkit.kernels import LogitsError, Rows


class ReportingJob(Job):
    """Its rows predict a text's `positions`. Any further `targets` are for the last row too."""

    accumulator: Accumulator
    positions: range
    targets: Ids

    @property
    def reducer(self) -> Reducer:
        return _report_together

    def advance(self, rows: Rows | Outputs | Reports) -> Iterable[Job] | None:
        if isinstance(rows, Reports):
            return self.take(rows)
        engines, kept, count = self.accumulator.engines, self.accumulator.kept, len(self.positions)
        try:
            parts = [report(engines, rows, self.targets[:count], kept)]
        except LogitsError as error:
            raise LogitsError(self.positions[error.row], error.cause) from None
        last = rows[count - 1 : count]
        parts += [report(engines, last, each[None], kept) for each in self.targets[count:]]
        return self.take(Reports.joined(parts))

    @abstractmethod
    def take(self, reports: Reports) -> Iterable[Job] | None:
        """There is an entry for each target."""


class ScoreJob(ReportingJob):
    """`bos` replaces each window's first tokens if the text has it."""

    def __init__(
        self, accumulator: Accumulator, windows: Sequence[Window], bos: list[int], most_rows: int
    ) -> None:
        self.accumulator, self.most_rows = accumulator, most_rows
        self.count = sum(window.end - window.first for window in windows)
        """How many of its tokens get a score."""
        self.unscored = windows[0].first if windows else 0
        """How many tokens come before the first that does."""
        self.is_one_window = list(windows) == [(0, self.unscored, accumulator.tokenized.length)]
        self._uncounted = self._remaining = 0
        self._windows, self._bos = windows, bos
        self._chunks: Iterator[tuple[TokenSequence, range, int]] = iter(())

    def start(self, position: int = 0) -> ScoreJob:
        """Call it just before submitting, with the first of the text's tokens that is left."""
        self._chunks = _chunks(self.accumulator, self._windows, self._bos, self.most_rows, position)
        self._next_chunk()
        return self

    @property
    def remaining(self) -> int:
        return self._remaining

    def take(self, reports: Reports) -> None:
        self.add(self.positions, reports)
        self._next_chunk()

    def add(self, positions: range, reports: Reports) -> None:
        self.accumulator.add(positions, reports)
        self._uncounted += len(positions)

    def take_count(self) -> int:
        """The tokens scored since the last call."""
        count, self._uncounted = self._uncounted, 0
        return count

    def _next_chunk(self) -> None:
        if chunk := next(self._chunks, None):
            sequence, self.positions, self._remaining = chunk
            self.sequences = [sequence]
            self.targets = self.accumulator.tokenized.text[self.positions]
        else:
            self.done = True


def _chunks(
    accumulator: Accumulator, windows: Sequence[Window], bos: list[int], rows: int, position: int
) -> Iterator[tuple[TokenSequence, range, int]]:
    """For each pass: its sequence, the positions that it scores, and the window's tokens left."""
    tokenized = accumulator.tokenized
    has_bos = tokenized.cut(0, len(bos)) == bos
    for start, first, end in windows:
        tokens = tokenized.cut(start, end - 1)  # The last token's row would predict nothing.
        if has_bos:  # A model that wants one is lost without it.
            tokens[: len(bos)] = bos[: len(tokens)]
        sequence, shift = TokenSequence([], first - start), len(tokenized.context)
        for low, high in even_chunks(max(first, shift + position), end, rows):
            sequence.tokens += tokens[len(sequence.tokens) : high - start - 1]
            sequence.outputs = high - low
            yield sequence, range(low - shift, high - shift), end - high


def _report_together(
    scheduler: JobScheduler, jobs: Sequence[ReportingJob], rows: Rows | Outputs
) -> Sequence[Rows | Outputs | Reports]:
    """One call for all reads a head's weights once. Without it, each job reports on its rows."""
    spans = list(pairwise(accumulate((len(job.positions) for job in jobs), initial=0)))
    if isinstance(rows, Outputs) and rows.head:
        targets, first = [job.targets for job in jobs], jobs[0].accumulator
        taken = [
            min(low + i, high - 1)
            for (low, high), own in zip(spans, targets, strict=True)
            for i in range(len(own))
        ]
        with suppress(Exception):  # Then each tries alone, and only the one at fault fails.
            states = Outputs([rows.models[0][taken]], rows.head)
            found = report(first.engines, states, np.concatenate(targets), first.kept)
            return [found[a:b] for a, b in pairwise(accumulate(map(len, targets), initial=0))]
    return [rows[low:high] for low, high in spans]
