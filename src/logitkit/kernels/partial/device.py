"""lk_summarise for a slice on a GPU, from the CUDA kernels and the array library's own work."""

import math
import operator
from functools import cached_property
from typing import Any

import numpy as np

from logitkit.kernels import _native
from logitkit.kernels.arrays import beside, cast, full, library_of, take
from logitkit.kernels.partial import summary
from logitkit.kernels.partial.summary import ID, LIST, RANKED, Heat, Partial, X, Y


def _is_scalar(setting: Any) -> bool:
    return setting is None or isinstance(setting, int | float | np.generic)


class DeviceSlice:
    def __init__(
        self, rows: _native.Rows, first_id: int, full_width: int, adjustments: dict[str, Any]
    ) -> None:
        self._rows, self._adjustments = rows, adjustments
        self._first_id, self._full_width = first_id, full_width
        self._logits = rows.buffers[0]
        self._library = library_of(self._logits)
        self._batch, self._width = rows.shape[:-1], rows.shape[-1]
        self._softcap, self._vocab_size = adjustments["softcap"], adjustments["vocab_size"]
        # Then a token's y follows from its logit alone.
        self._is_plain = (
            adjustments["mask"] is None
            and adjustments["logit_bias"] is None
            and _is_scalar(self._vocab_size)
        )

    def reduce(
        self, k: int, weigh: bool, targets: Any, temperature: Any, ignore_index: int
    ) -> Partial:
        if operator.index(k) < 0:
            raise ValueError(f"k must be in [0, {summary.MAX_VOCABULARY}], got {k}")
        table = self._summarise(k, temperature if weigh else None, weigh)
        if targets is not None:
            self._find_targets(table, targets, ignore_index)
        return Partial(table)

    def candidates(self, k: int, heat: Heat) -> Partial:
        cuts, where = heat.cuts, self._library.where
        warm = cuts["temperature"] > 0
        raced = warm & (cuts["top_k"] <= 0)
        cut_temperature = np.where(raced & ~cuts["temperature_last"], cuts["temperature"], 1)
        weigh = heat.weigh and heat.limits is None and bool((raced & (cuts["top_p"] < 1)).any())
        table = self._summarise(k, cut_temperature, weigh)
        if not raced.any():
            return Partial(table)
        runners, adjustments = self._rows, self._adjustments
        if heat.limits is not None:
            runners, adjustments = self._weigh_before(table, heat.limits), {}
        seed, step, sequence = heat.noise
        winners = _native.sample(
            runners,
            temperature=cuts["temperature"],
            min_p=cuts["min_p"],
            temperature_last=cuts["temperature_last"],
            **adjustments,
            seed=seed,
            step=step,
            sequence=sequence,
        )
        listed = self._library.full_like(table[..., LIST + ID :: RANKED], -1)
        listed[..., 0] = winners
        listed = where(beside(table, raced[..., None]), listed, table[..., LIST + ID :: RANKED])
        self._write_list(table, cast(listed, "int64"), *self._ranked(cast(listed, "int64")))
        return Partial(table)

    def _summarise(self, k: int, temperature: Any, weigh: bool) -> Any:
        count = min(max(k, 1), self._width)
        if weigh:
            ids, logprobs = _native.top_logprobs(
                self._rows, count, temperature=temperature, **self._adjustments
            )
        elif count == 1:
            ids = _native.argmax(self._rows, **self._adjustments)[..., None]
        else:
            ids, _ = _native.top_k(self._rows, count, **self._adjustments)
        y, x = self._ranked(ids)
        table = full(self._logits, (*self._batch, LIST + RANKED * k), -math.inf)
        table[..., summary.FAULT] = math.inf
        self._refuse(table, self._has_fault(ids[..., 0]))
        table[..., summary.BEST] = y[..., 0]
        table[..., summary.TEMPERATURE] = self._by_row(temperature, 1)
        table[..., summary.MASS : summary.MASS_BEFORE + 1] = 0
        if weigh:
            mass = self._library.exp(-cast(logprobs[..., 0], "float64"))
            table[..., summary.MASS] = self._library.where(ids[..., 0] < 0, 0, mass)
        if k > count:
            table[..., LIST + ID :: RANKED] = -1
        if k:
            self._write_list(table[..., : LIST + RANKED * count], ids, y, x)
        return table

    @staticmethod
    def _write_list(table: Any, ids: Any, y: Any, x: Any) -> None:
        for field, values in (ID, ids), (Y, y), (X, x):
            table[..., LIST + field :: RANKED] = values

    def _refuse(self, table: Any, rows: Any) -> None:
        faults = table[..., summary.FAULT]
        table[..., summary.FAULT] = self._library.where(rows, summary.UNNAMED_FAULT, faults)

    def _has_fault(self, best_ids: Any) -> Any:
        """The kernels give -1 both for NaN or +inf and for a slice with no token left."""
        if self._is_plain:
            tokens = self._logits[..., : max(self._end - self._first_id, 0)]
            if not tokens.shape[-1]:
                return best_ids >= 0
            return ~(self._library.amax(tokens, -1) < math.inf)
        zeros = self._library.zeros_like(self._logits)
        harmless = self._library.where(self._logits <= self._lowest, self._logits, zeros)
        return (best_ids < 0) & (_native.argmax(self._shard(harmless), **self._adjustments) >= 0)

    def _find_targets(self, table: Any, targets: Any, ignore_index: int) -> None:
        if not _native.on_device(targets):
            # The host's kernel checks them, on a slice of one token.
            probe = _native.shard(np.zeros((*self._batch, 1)), 0, self._full_width)
            settings = (
                {} if _native.on_device(self._vocab_size) else {"vocab_size": self._vocab_size}
            )
            _native.summarise(probe, 0, False, settings, targets, ignore_index)
            targets = beside(table, np.asarray(targets, np.int64))
        elif tuple(targets.shape) != self._batch or "int" not in str(targets.dtype):
            raise ValueError(
                f"targets must have one integer id per row, shape {self._batch}, "
                f"got {targets.dtype} of shape {tuple(targets.shape)}"
            )
        targets, where = cast(targets, "int64"), self._library.where
        exists = (targets >= 0) & (targets < self._end)
        here = exists & (targets >= self._first_id) & (targets < self._first_id + self._width)
        y = self._ranked(where(here, targets, -1)[..., None])[0][..., 0]
        table[..., summary.TARGET] = where(
            targets == ignore_index, math.inf, where(y < math.inf, y, -math.inf)
        )
        self._refuse(table, ~exists)

    def _weigh_before(self, table: Any, limits: Any) -> _native.Rows:
        """Writes the exact masses, and gives the y of the tokens that rank before the limits."""
        library, y = self._library, self._y
        limit = beside(table, limits[..., None, :])
        ids = library.cumsum(full(y, (self._width,), 1), 0) + (self._first_id - 1)
        wins_tie = ids < limit[..., ID]
        if self._softcap is not None:
            x = self._tie_breakers(self._widen(self._logits))
            wins_tie = library.where(x == limit[..., X], wins_tie, x > limit[..., X])
        before = library.where(y == limit[..., Y], wins_tie, y > limit[..., Y])
        row = table[..., None, :]
        weights = library.exp((y - row[..., summary.BEST]) / row[..., summary.TEMPERATURE])
        table[..., summary.MASS] = library.where(y > -math.inf, weights, 0).sum(-1)
        table[..., summary.MASS_BEFORE] = library.where(before, weights, 0).sum(-1)
        return self._shard(library.where(before, y, -math.inf))

    def _ranked(self, ids: Any) -> tuple[Any, Any]:
        """The float64 y and x of the slice's tokens. Id -1 has y -inf."""
        columns, where = (ids - self._first_id).clip(0, None), self._library.where
        x = y = self._widen(take(self._logits, columns))
        if not self._is_plain:
            y = take(self._y, columns)
        elif self._softcap is not None:
            finite = self._library.isfinite(x)
            y = where(finite, _native.softcap(where(finite, x, 0), self._softcap), x)
        return where((ids >= 0) & (y > -math.inf), y, -math.inf), self._tie_breakers(x)

    @cached_property
    def _y(self) -> Any:
        """Of the whole slice, or NaN where the kernels refuse it."""
        return _native.filter_logits(self._shard(self._widen(self._logits)), **self._adjustments)

    def _widen(self, logits: Any) -> Any:
        """Under a softcap, the lowest value of the logits' own dtype is a ban."""
        x = cast(logits, "float64")
        if self._softcap is None:
            return x
        return self._library.where((x == self._lowest) & self._is_capped, -math.inf, x)

    def _tie_breakers(self, x: Any) -> Any:
        if self._softcap is None:
            return 0
        return self._library.where(self._library.isfinite(x) & self._is_capped, x, 0)

    @cached_property
    def _is_capped(self) -> Any:
        caps = self._by_row(self._softcap, 0)
        return True if isinstance(caps, float) else (caps > 0)[..., None]

    @cached_property
    def _lowest(self) -> float:
        return float(self._library.finfo(self._logits.dtype).min)

    @cached_property
    def _end(self) -> Any:
        """Where the whole vocabulary's tokens end."""
        end = self._by_row(self._vocab_size, self._full_width)
        return int(end) if isinstance(end, float) else end

    def _by_row(self, setting: Any, default: float) -> Any:
        """A setting that a kernel has checked, as a float or an array on the device."""
        if _native.on_device(setting):
            return setting
        values = np.array(default if setting is None else setting, np.float64)
        values[np.isnan(values)] = default
        return beside(self._logits, values) if values.ndim else float(values)

    def _shard(self, logits: Any) -> _native.Rows:
        return _native.shard(logits, self._first_id, self._full_width)
