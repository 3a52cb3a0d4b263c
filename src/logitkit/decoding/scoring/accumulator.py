"""The per-token results of one text, gathered pass by pass."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from logitkit.decoding.fusion import provenance_of
from logitkit.decoding.scoring.reports import Report, Reports
from logitkit.decoding.scoring.result import Comparison, Ids, Score
from logitkit.decoding.scoring.tokenized import TokenizedText
from logitkit.decoding.scoring.windows import Windowing
from logitkit.engine import Engine


class Accumulator:
    """What is kept of the rows of one text: those of a model, and perhaps of its reference."""

    def __init__(
        self, tokenized: TokenizedText, engines: Sequence[Engine], top: int, windowing: Windowing
    ) -> None:
        self.tokenized, self.engines = tokenized, engines
        self.kept = max(top, 1)  # The first is the greedy token.
        self._top, self._windowing = top, windowing
        self._fallbacks: list[dict[str, None]] = [{} for _ in engines]
        ids, values = np.empty((0, self.kept), np.int64), np.empty((0, self.kept))
        nothing = Report(values[:, 0], ids[:, 0], ids, values)
        self._chunks: list[tuple[Ids, Reports]] = [
            (ids[:, 0], Reports([nothing] * len(engines), values[:, 0]))
        ]

    def add(self, positions: range, reports: Reports) -> None:
        for engine, seen in zip(self.engines, self._fallbacks, strict=True):
            seen |= dict.fromkeys(provenance_of(engine).fallbacks)
        # One append, so that all arrays agree wherever Ctrl-C strikes.
        self._chunks.append((np.arange(positions.start, positions.stop), reports))

    def result(self, error: Exception | None = None) -> Score:
        chunks = list(self._chunks)
        positions = np.concatenate([positions for positions, _ in chunks])
        reports = Reports.joined([reports for _, reports in chunks])
        own, *others = (
            self._score(positions, each, tuple(fallbacks), error)
            for each, fallbacks in zip(reports.models, self._fallbacks, strict=True)
        )
        if not others:
            return own
        return replace(
            own, comparison=Comparison(others[0], reports.kl, own.greedy == others[0].greedy)
        )

    def _score(
        self, positions: Ids, report: Report, fallbacks: tuple[str, ...], error: Exception | None
    ) -> Score:
        logprobs, ranks, top_ids, top_logprobs = report
        return Score(
            tokens=self.tokenized.text[positions],
            positions=positions,
            nll=0.0 - logprobs,  # Negation would give a certain token -0.0.
            ranks=ranks,
            greedy=top_ids[:, 0].copy(),
            top_ids=top_ids[:, : self._top],
            top_logprobs=top_logprobs[:, : self._top],
            text_tokens=self.tokenized.text,
            byte_count=int(self.tokenized.sizes[positions].sum()),
            window=self._windowing.window,
            stride=self._windowing.stride,
            fallbacks=fallbacks,
            error=error,
        )
