"""The per-token results of one text, gathered pass by pass."""

from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np

from logitkit.decoding.fusion import provenance_of
from logitkit.decoding.scoring.divergence import kl_divergence
from logitkit.decoding.scoring.reader import Hidden
from logitkit.decoding.scoring.result import Comparison, Ids, Score, Values
from logitkit.decoding.scoring.tokenized import TokenizedText
from logitkit.decoding.scoring.windows import Windowing
from logitkit.engine import Engine
from logitkit.kernels import LogitsError, Rows, report_tokens, to_host
from logitkit.kernels.errors import refused_on_device


class _Report(NamedTuple):
    logprobs: Values
    ranks: Ids
    top_ids: Ids
    top_logprobs: Values


class _Chunk(NamedTuple):
    positions: Ids
    reports: list[_Report]
    kl: Values


class Accumulator:
    """What is kept of the rows of one text: those of a model, and perhaps of its reference."""

    def __init__(
        self, tokenized: TokenizedText, engines: list[Engine], top: int, windowing: Windowing
    ) -> None:
        self.tokenized = tokenized
        self._engines, self._top, self._windowing = engines, top, windowing
        self._fallbacks: list[dict[str, None]] = [{} for _ in engines]
        self._kept = max(top, 1)  # The first is the greedy token.
        ids, values = np.empty((0, self._kept), np.int64), np.empty((0, self._kept))
        nothing = _Report(values[:, 0], ids[:, 0], ids, values)
        self._chunks = [_Chunk(ids[:, 0], [nothing] * len(engines), values[:, 0])]

    def add(self, span: range, batches: list[Rows | Hidden]) -> None:
        """Reduce each engine's rows, which predict the text's tokens in `span`."""
        positions = np.array(span)
        reports = [
            self._report(engine, rows, positions)
            for engine, rows in zip(self._engines, batches, strict=True)
        ]
        kl = np.empty(0)
        if len(batches) > 1:
            shared = min(engine.vocab_size for engine in self._engines)
            model, reference = cast(list[Rows], batches)
            kl = kl_divergence(reference, model, shared)
        for engine, seen in zip(self._engines, self._fallbacks, strict=True):
            seen |= dict.fromkeys(provenance_of(engine).fallbacks)
        # One append, so that all arrays agree wherever Ctrl-C strikes.
        self._chunks.append(_Chunk(positions, reports, kl))

    def result(self) -> Score:
        own, *others = map(self._score, range(len(self._engines)))
        if not others:
            return own
        kl = np.concatenate([chunk.kl for chunk in self._chunks])
        return replace(own, comparison=Comparison(others[0], kl, own.greedy == others[0].greedy))

    def _report(self, engine: Engine, rows: Rows | Hidden, positions: Ids) -> _Report:
        targets = self.tokenized.text[positions]
        try:
            if isinstance(rows, Hidden):
                found = rows.head.report_targets(rows.states, targets, self._kept)
            else:
                found = report_tokens(rows, targets, self._kept, vocab_size=engine.vocab_size)
        except LogitsError as error:
            raise LogitsError(int(positions[error.row]), error.cause) from None
        report = _Report(*map(to_host, found))
        if len(refused := positions[np.isnan(report.logprobs)]):
            raise refused_on_device(int(refused[0]))
        return report

    def _score(self, model: int) -> Score:
        positions = np.concatenate([chunk.positions for chunk in self._chunks])
        reports = (chunk.reports[model] for chunk in self._chunks)
        logprobs, ranks, top_ids, top_logprobs = map(np.concatenate, zip(*reports, strict=True))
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
            fallbacks=tuple(self._fallbacks[model]),
        )
