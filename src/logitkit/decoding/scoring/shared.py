"""The job that scores, once, the tokens with which several texts go on alike."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby

import numpy as np

from logitkit.decoding.scheduling import Job, TokenSequence
from logitkit.decoding.scoring.job import ReportingJob, ScoreJob
from logitkit.decoding.scoring.reports import Reports


def job_for(texts: Sequence[ScoreJob], position: int, slots: int) -> Job:
    """For sorted texts of one window each, which are alike and scored up to `position`."""
    return texts[0].start(position) if len(texts) == 1 else SharedJob(texts, position, slots)


class SharedJob(ReportingJob):
    """A node of the texts' trie. Its last row scores each token at which they part."""

    def __init__(self, texts: Sequence[ScoreJob], position: int, slots: int) -> None:
        self._texts, self._slots, first = texts, slots, texts[0]
        self.accumulator, tokenized = first.accumulator, first.accumulator.tokenized
        self.width = min(len(texts), slots)  # So that its branches find it in the cache.
        ends = (each.accumulator.tokenized.text for each in (first, texts[-1]))
        low, high = (text[position : position + first.most_rows] for text in ends)
        length = min(len(low), len(high))
        last = position + int(np.append(low[: length - 1] != high[: length - 1], True).argmax())
        self.positions = range(position, last + 1)
        self._branches = [
            (token, list(same))
            for token, same in groupby(texts, lambda each: each.accumulator.tokenized.text[last])
        ]
        self.targets = np.append(low[: last - position], [token for token, _ in self._branches])
        tokens = tokenized.cut(0, len(tokenized.context) + last)
        self.sequences = [TokenSequence(tokens, first.unscored, len(self.positions))]

    def take(self, reports: Reports) -> list[Job]:
        common, following = len(self.positions) - 1, list[Job]()
        for index, (_, texts) in enumerate(self._branches, common):
            own = Reports.joined([reports[:common], reports[index : index + 1]])
            for text in texts:
                text.add(self.positions, own)
                text.done = self.positions.stop == len(text.accumulator.tokenized.text)
            following += [text for text in texts if text.done]  # The step is to report them.
            if rest := [text for text in texts if not text.done]:
                following.append(job_for(rest, self.positions.stop, self._slots))
        self.done = True
        return following

    def stop(self, error: Exception | None = None) -> None:
        for text in self._texts:
            text.stop(error)
        super().stop(error)
