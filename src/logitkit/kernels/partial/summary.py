"""What a slice of the vocabulary boils down to, and how such summaries combine."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from logitkit.checks import Errors, check_choice
from logitkit.kernels._native import combine_tables, on_device, to_host
from logitkit.kernels.arrays import cast, library_of, stable_order, take
from logitkit.kernels.errors import LogitsError

MAX_VOCABULARY = 1 << 24
# A table's columns are an lk_shard_summary of logitkit.h, and then each lk_shard_token.
FAULT, BEST, TEMPERATURE, MASS, MASS_BEFORE, TARGET, LIST = range(7)
ID, Y, X, RANKED = range(4)
UNNAMED_FAULT = 2.0 * MAX_VOCABULARY
_FLOAT32_LIMIT = float(np.finfo(np.float32).max)


class Heat(NamedTuple):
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

    table: Any

    @property
    def count(self) -> int:
        """The length of each row's list of tokens."""
        return int(self.table.shape[-1] - LIST) // RANKED

    def listed(self, field: int) -> Any:
        """The ID, Y or X of the listed tokens, best first."""
        return self.table[..., LIST + field :: RANKED]

    def on_host(self) -> "Partial":
        return Partial(to_host(self.table))

    def refused(self, errors: Errors = "mark") -> Any:
        """Which rows have NaN, +inf or no token. On the host, the first may raise instead."""
        check_choice("errors", errors, Errors)
        table = self.table
        is_read = table[..., TARGET] < math.inf
        bad = is_read & ((table[..., FAULT] < math.inf) | (table[..., BEST] == -math.inf))
        if errors == "raise" and not on_device(table) and bad.any():
            row = int(bad.argmax())
            raise LogitsError(row, _cause(table[..., FAULT].flat[row]))
        return bad

    def argmax(self, errors: Errors = "raise") -> Any:
        return self._ids(self.refused(errors))[..., 0]

    @np.errstate(all="ignore")
    def top_logprobs(self, errors: Errors = "raise", *, wide: bool = False) -> tuple[Any, Any]:
        return self._leaders(self._logprobs(self.listed(Y)), errors, wide)

    @np.errstate(all="ignore")
    def nll(self, errors: Errors = "raise") -> Any:
        target, where = self.table[..., TARGET], library_of(self.table).where
        values = 0 - self._logprobs(target[..., None])[..., 0]
        return where(target == math.inf, 0, where(self.refused(errors), math.nan, values))

    def _logprobs(self, y: Any) -> Any:
        table = self.table[..., None, :]
        log_mass = library_of(table).log(table[..., MASS])
        return (y - table[..., BEST]) / table[..., TEMPERATURE] - log_mass

    def _ids(self, refused: Any) -> Any:
        return cast(library_of(self.table).where(refused[..., None], -1, self.listed(ID)), "int64")

    def _leaders(self, values: Any, errors: Errors, wide: bool) -> tuple[Any, Any]:
        refused, where = self.refused(errors), library_of(self.table).where
        values = where(refused[..., None], math.nan, values)
        if not wide:
            finite = values.clip(-_FLOAT32_LIMIT, _FLOAT32_LIMIT)
            values = cast(where(values == -math.inf, values, finite), "float32")
        return self._ids(refused), values


def _in_rank_order(tokens: Any, count: int) -> Any:
    """The first of the lists of (id, y, x), by the contract: greatest y, greatest x, least id."""
    ids, y, x = (tokens[..., field::RANKED] for field in (ID, Y, X))
    order = stable_order(ids)
    for keys in x, y:  # 0 - x is never -0.0, which a radix sort would tell from 0.0
        order = take(order, stable_order(0 - take(keys, order)))
    first = RANKED * order[..., :count]
    columns = library_of(tokens).stack([first + ID, first + Y, first + X], -1)
    return take(tokens, columns.reshape(*first.shape[:-1], RANKED * first.shape[-1]))


def combine(parts: Sequence[Partial], count: int | None = None) -> Partial:
    """The Partial of all these slices together. They must not overlap.

    It lists the best `count` of their tokens: by default, as many as the longest of their lists.
    """
    count = max(part.count for part in parts) if count is None else count
    if on_device(parts[0].table):
        return _combine_on_device(parts, count)
    return Partial(combine_tables([part.table for part in parts], count))


def _combine_on_device(parts: Sequence[Partial], count: int) -> Partial:
    library = library_of(parts[0].table)
    each = library.stack([part.table[..., :LIST] for part in parts])
    whole = library.amax(each, 0)  # right for BEST, TEMPERATURE and TARGET
    whole[..., FAULT] = library.amin(each[..., FAULT], 0)
    scales = library.exp((each[..., BEST] - whole[..., BEST]) / each[..., TEMPERATURE])
    scales = library.where(each[..., BEST] > -math.inf, scales, 0)
    masses = slice(MASS, MASS_BEFORE + 1)
    whole[..., masses] = (each[..., masses] * scales[..., None]).sum(0)
    if not count:
        return Partial(whole)
    tokens = library.concatenate([part.table[..., LIST:] for part in parts], axis=-1)
    return Partial(library.concatenate([whole, _in_rank_order(tokens, count)], axis=-1))
