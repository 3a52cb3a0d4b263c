"""The job that evaluates a context once, and scores the first token of each text after it."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from logitkit.decoding.scheduling import Job, JobScheduler, Reducer, TokenSequence
from logitkit.decoding.scoring.job import ScoreJob, report_together
from logitkit.decoding.scoring.reports import Outputs


class ContextJob(Job):
    """Its texts then go on as jobs of their own. A text of one token needs no further pass."""

    def __init__(self, first: ScoreJob) -> None:
        self.texts = [first.start(shares_first_row=True)]
        context = first.accumulator.tokenized.context.tolist()
        self.sequences = [TokenSequence(context, len(context))]

    def add(self, text: ScoreJob) -> bool:
        """Whether the text has this context. A slot is set aside for each that has."""
        new, own = (each.accumulator.tokenized.context for each in (text, self.texts[0]))
        if fits := np.array_equal(new, own):
            self.texts.append(text.start(shares_first_row=True))
            self.width = len(self.texts)
        return fits

    @property
    def reducer(self) -> Reducer:
        return _row_for_each_text

    def advance(self, rows: Sequence[Any]) -> list[ScoreJob]:
        for text, own in zip(self.texts, rows, strict=True):
            try:
                text.advance(own)
            except Exception as error:
                text.stop(error)
        self.done = True
        return self.texts

    def stop(self, error: Exception | None = None) -> None:
        for text in self.texts:
            text.stop(error)
        super().stop(error)


def _row_for_each_text(
    scheduler: JobScheduler, jobs: Sequence[ContextJob], rows: Outputs
) -> list[Sequence[Any]]:
    counts = [len(job.texts) for job in jobs]
    if rows.head is None:
        return [[rows[i : i + 1]] * count for i, count in enumerate(counts)]
    repeated = rows.models[0][np.repeat(range(len(jobs)), counts).tolist()]
    texts = [text for job in jobs for text in job.texts]
    found = report_together(scheduler, texts, Outputs([repeated], rows.head))
    return [found[low:high] for low, high in pairwise(accumulate(counts, initial=0))]
