"""What a slice of the vocabulary boils down to, and how such summaries combine."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from logitkit.checks import Errors, check_choice
from logitkit.kernels._shards import combine_tables
from logitkit.kernels.errors import LogitsError

MAX_VOCABULARY = 1 << 24
# A table's columns are an lk_shard_summary of logitkit.h, and then each lk_shard_token.
FAULT, BEST, TEMPERATURE, MASS, MASS_BEFORE, TARGET, LIST = range(7)
ID, Y, X, RANKED = range(4)
UNNAMED_FAULT = 2.0 * MAX_VOCABULARY
_FLOAT32_LIMIT = float(np.finfo(np.float32).max)


class RoundQuery(NamedTuple):
    """One round of a draw: what each slice is asked."""

    cuts: Mapping[str, NDArray[Any]]
    noise: tuple[Any, Any, Any]  # seed, step, sequence
    limits: NDArray[np.float64] | None  # (id, y, x) a row; see lk_shard_query
    weigh: bool
    exactly: bool


def _cause(fault: float) -> str:
    if fault == math.inf:
        return "no token is left: all are -inf, masked or banned"
    if fault >= UNNAMED_FAULT:
        return "a logit is NaN or +inf"
    is_infinite, token = divmod(int(fault), MAX_VOCABULARY)
    return f"the logit of token {token} is {'+inf' if is_infinite else 'NaN'}"


@dataclass(slots=True)
class Partial:
    """A few float64 numbers for each row of some slices. Read results once all are combined."""

    table: NDArray[np.float64]

    @property
    def count(self) -> int:
        """The length of each row's list of tokens."""
        return int(self.table.shape[-1] - LIST) // RANKED

    def listed(self, field: int) -> Any:
        """The ID, Y or X of the listed tokens, best first."""
        return self.table[..., LIST + field :: RANKED]

    def refused(self, errors: Errors = "mark") -> Any:
        """Which rows have NaN, +inf or no token. The first may raise instead."""
        check_choice("errors", errors, Errors)
        table = self.table
        is_read = table[..., TARGET] < math.inf
        bad = is_read & ((table[..., FAULT] < math.inf) | (table[..., BEST] == -math.inf))
        if errors == "raise" and bad.any():
            row = int(bad.argmax())
            raise LogitsError(row, _cause(table[..., FAULT].flat[row]))
        return bad

    def argmax(self, errors: Errors = "raise") -> Any:
        return self._ids(self.refused(errors))[..., 0]

    @np.errstate(all="ignore")
    def top_logprobs(self, errors: Errors = "raise", *, wide: bool = False) -> tuple[Any, Any]:
        refused = self.refused(errors)
        values = np.where(refused[..., None], math.nan, self._logprobs(self.listed(Y)))
        if not wide:
            finite = values.clip(-_FLOAT32_LIMIT, _FLOAT32_LIMIT)
            values = np.where(values == -math.inf, values, finite).astype(np.float32)
        return self._ids(refused), values

    @np.errstate(all="ignore")
    def nll(self, errors: Errors = "raise") -> Any:
        target = self.table[..., TARGET]
        values = 0 - self._logprobs(target[..., None])[..., 0]
        return np.where(target == math.inf, 0, np.where(self.refused(errors), math.nan, values))

    def _logprobs(self, y: Any) -> Any:
        table = self.table[..., None, :]
        return (y - table[..., BEST]) / table[..., TEMPERATURE] - np.log(table[..., MASS])

    def _ids(self, refused: Any) -> Any:
        return np.where(refused[..., None], -1, self.listed(ID)).astype(np.int64)


def combine(parts: Sequence[Partial], count: int | None = None) -> Partial:
    """The Partial of all these slices together. They must not overlap.

    It lists the best `count` of their tokens: by default, as many as the longest of their lists.
    """
    count = max(part.count for part in parts) if count is None else count
    return Partial(combine_tables([part.table for part in parts], count))
