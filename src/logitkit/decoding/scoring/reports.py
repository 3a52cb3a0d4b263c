"""From a pass's rows to the figures of the tokens that they predict."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from logitkit.decoding.scoring.divergence import divergences
from logitkit.decoding.scoring.result import Ids, Values
from logitkit.engine import Engine
from logitkit.kernels import Rows, report_tokens, to_host
from logitkit.kernels.errors import refused_on_device
from logitkit.kernels.head import TiledHead


class Report(NamedTuple):
    """One model's figures for some tokens."""

    logprobs: Values
    ranks: Ids
    top_ids: Ids
    top_logprobs: Values


@dataclass(frozen=True)
class Reports:
    """Those of a model, and perhaps of its reference with the divergence from it."""

    models: list[Report]
    kl: Values

    @staticmethod
    def joined(parts: Sequence[Reports]) -> Reports:
        by_model = zip(*(each.models for each in parts), strict=True)
        models = [Report(*map(np.concatenate, zip(*each, strict=True))) for each in by_model]
        return Reports(models, np.concatenate([each.kl for each in parts]))

    def __getitem__(self, rows: slice) -> Reports:
        models = [Report._make(column[rows] for column in each) for each in self.models]
        return Reports(models, self.kl[rows])


@dataclass(frozen=True)
class Outputs:
    """For each model, the rows of a pass. With a `head`, they are hidden states."""

    models: list[Any]
    head: TiledHead | None = None

    def __getitem__(self, rows: slice) -> Outputs:
        return Outputs([each[rows] for each in self.models], self.head)


def report(engines: Sequence[Engine], rows: Rows | Outputs, targets: Ids, top: int) -> Reports:
    outputs = rows if isinstance(rows, Outputs) else Outputs([rows])
    models = []
    for engine, own in zip(engines, outputs.models, strict=True):
        if outputs.head:
            found = outputs.head.report_targets(own, targets, top)
        else:
            found = report_tokens(own, targets, top, vocab_size=engine.vocab_size)
        models.append(Report(*map(to_host, found)))
        if len(refused := np.flatnonzero(np.isnan(models[-1].logprobs))):
            raise refused_on_device(int(refused[0]))
    if len(engines) == 1:
        return Reports(models, np.empty(0))
    model, reference = outputs.models
    shared = min(engine.vocab_size for engine in engines)
    return Reports(models, divergences(reference, model, shared))
