"""The log-probabilities of a batch of draws, as arrays."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from logitkit.sampler.sampler import Logprobs


class BatchLogprobs(NamedTuple):
    """Each row's `Logprobs`, on the device of the logits.

    The top tokens are [rows, max_logprobs], padded with -1 and -inf. A row that was refused, or
    whose slot has no `logprobs` setting, has NaN and -1 throughout.
    """

    logprobs: Any
    ranks: Any
    top_ids: Any
    top_logprobs: Any


def as_arrays(count: int, integers: Any, floats: Any, k: int) -> BatchLogprobs:
    tops = (each[count:].reshape(count, k) for each in (integers, floats))
    return BatchLogprobs(floats[:count], integers[:count], *tops)


def from_host(reports: Sequence[Logprobs | None], k: int) -> BatchLogprobs:
    count = len(reports)
    found = as_arrays(count, np.full(count * (1 + k), -1), np.full(count * (1 + k), np.nan), k)
    for row, report in enumerate(reports):
        if report is not None and not np.isnan(report.logprob):
            listed = len(report.top_ids)
            found.logprobs[row], found.ranks[row] = report.logprob, report.rank
            found.top_ids[row, :listed] = report.top_ids
            found.top_logprobs[row] = [*report.top_logprobs, *[-np.inf] * (k - listed)]
    return found
