"""The samplers of a serving engine: numbered slots, drawn from together."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from typing import Any, Unpack

import numpy as np

from logitkit.checks import check_integer, one_thread_at_a_time
from logitkit.kernels import Rows, Slots, like, on_device, verify_chains
from logitkit.kernels.devices import array_on
from logitkit.sampler.reports import BatchLogprobs, as_arrays, from_host
from logitkit.sampler.sampler import Logprobs, Sampler, sample_batch
from logitkit.sampler.settings import PresetName, Settings, copy_settings
from logitkit.sampler.verification import Rule, check_rule, check_verifiable, read_drafts

MAX_SLOTS = 2**16
_MAX_TOKENS = 2**24


class BatchSampler:
    """Slots that each hold the settings, seed and history of one request, as a `Sampler` does.

    On a GPU the slots are allocated once, and only `tokens` and `sampler` wait for the device.
    `sample`, `verify`, `accept` and `rewind` can be captured in a CUDA graph, which stays valid as
    requests are added and removed.

    Args:
        slots: How many requests it holds.
        vocab_size: The number of real tokens. Rows may be padded beyond it.
        max_length: The most tokens in a slot, the prompt included.
        device: None for the CPU; else a torch device or its name, or a CuPy device.
        max_logprobs: The most that a request's `logprobs` may be. None allows no reports.

    A device cannot raise. If a device array names a slot twice, the later rows give -1. An `accept`
    or `rewind` that does not fit empties its slot, which gives -1 until a request is added.
    """

    def __init__(
        self,
        slots: int,
        *,
        vocab_size: int,
        max_length: int,
        device: Any = None,
        max_logprobs: int | None = 20,
    ) -> None:
        count = check_integer("slots", slots, 1, MAX_SLOTS)
        self._vocab_size = check_integer("vocab_size", vocab_size, 1, _MAX_TOKENS)
        self._max_length = check_integer("max_length", max_length, 1, _MAX_TOKENS)
        self._k = -1
        if max_logprobs is not None:
            self._k = min(check_integer("max_logprobs", max_logprobs, 0), self._vocab_size)
        self._samplers: list[Sampler | None] = [None] * count
        self._stand_ins: list[Sampler] = []
        self._last: tuple[int, Any, Any] | list[Logprobs | None] | None = None
        self._lock = threading.Lock()
        self._slots = None
        if on_device(array := array_on(device)):
            self._slots = Slots(array, count, self._max_length, self._vocab_size)

    def __repr__(self) -> str:
        used = sum(each is not None for each in self._samplers)
        place = "a GPU" if self._slots else "the CPU"
        return f"<BatchSampler on {place}, with {used} of {len(self._samplers)} slots in use>"

    def add(
        self,
        slot: int,
        prompt: Iterable[int] = (),
        *,
        seed: int | None = None,
        preset: PresetName | None = None,
        **settings: Unpack[Settings],
    ) -> None:
        """Start a request, in place of any that the slot holds. The settings are a `Sampler`'s."""
        size = settings.get("vocab_size")
        size = self._vocab_size if size is None else size
        settings["vocab_size"] = check_integer("vocab_size", size, 1, self._vocab_size)
        sampler = Sampler(seed, preset, **copy_settings(settings))
        sampler.reset(prompt)
        with self._alone():
            self._put(self._check_slot(slot), sampler, self._vocab_size)

    def remove(self, slot: int) -> None:
        """Free a slot. It may be free already."""
        with self._alone():
            slot = self._check_slot(slot)
            if self._slots:
                self._slots.free(slot)
            self._samplers[slot] = None

    def sample(self, logits: Any, slots: Any, mask: Any = None) -> Any:
        """Draw a token from each row of [rows, width], and record it in that row's slot.

        `slots` has a slot for each row, or -1 for a row of padding, and may be a device array.
        `mask` has booleans or a bitmask for each row. Padding, a bad row and a full slot give -1,
        and record nothing.
        """
        with self._alone():
            slots = self._read_slots(slots, distinct=True)
            self._check_logits(logits, len(slots))
            self._last = None
            if self._slots:
                tokens, integers, floats = self._slots.sample(logits, slots, mask, self._k)
                self._last = len(slots), integers, floats
                return tokens
            samplers, skipped = self._samplers_for(slots)
            tokens = sample_batch(samplers, logits, mask=mask, errors="mark")
            for row in skipped:
                tokens[row] = -1
                samplers[row].reset()
            self._last = [each.logprobs for each in samplers] if self._k >= 0 else None
            return tokens

    @property
    def logprobs(self) -> BatchLogprobs | None:
        """The reports of the last `sample`, by row; None before it, or without `max_logprobs`."""
        if (last := self._last) is None or self._k < 0:
            return None
        return from_host(last, self._k) if isinstance(last, list) else as_arrays(*last, self._k)

    def verify(
        self,
        logits: Any,
        slots: Any,
        tokens: Any,
        *,
        rule: Rule = "coupled",
        draft_logits: Any = None,
        mask: Any = None,
    ) -> Any:
        """Record the accepted start of each slot's draft, and one token more, as `verify` does.

        `logits` is [sequences, K + 1, width], and `tokens` [sequences, K] with -1 after a shorter
        draft. The result is [sequences, K + 1], padded with -1. A draft is cut where its slot would
        be full. A sequence that needs a bad row gives -1 throughout, and records nothing.
        """
        check_rule(rule, draft_logits)
        with self._alone():
            slots, drafts = self._read_slots(slots, distinct=True), read_drafts(tokens, logits)
            self._check_logits(logits, None)
            named = range(len(self._samplers)) if on_device(slots) else slots[slots >= 0]
            for sampler in filter(None, (self._samplers[slot] for slot in named)):
                check_verifiable(sampler)
            self._last = None
            if self._slots:
                return self._slots.verify(
                    logits, slots, mask, drafts, rule == "ratio", draft_logits
                )
            found = self._verify_on_host(logits, slots, mask, drafts, rule == "ratio", draft_logits)
            return like(logits, found)

    def accept(self, slots: Any, tokens: Any) -> None:
        """Record tokens that were chosen elsewhere, in order. -1 is passed over.

        Each argument is an integer or has one for each token, and may be a device array.
        """
        self._edit(slots, tokens, "tokens", -1, self._vocab_size - 1)

    def rewind(self, slots: Any, count: Any = 1) -> None:
        """Forget the last tokens of each slot. The arguments are as those of `accept`."""
        self._edit(slots, count, "count", 0, self._max_length)

    def sampler(self, slot: int) -> Sampler:
        """A `Sampler` that would go on as the slot does. Its `state()` saves the request."""
        with self._alone():
            sampler = self._sampler_in(self._check_slot(slot))
            if self._slots:
                sampler._chain.reread_slot()
            return sampler.copy()

    def tokens(self, slot: int) -> list[int]:
        """Those that the slot has drawn or accepted since its prompt."""
        return self.sampler(slot).tokens

    def _hold(self, slot: int, sampler: Sampler, width: int) -> None:
        """Before each draw for a Sampler that is also used on its own, as the scheduler's are."""
        held = self._samplers[slot]
        if self._slots and held is sampler and sampler._chain.has_slot(self._slots, slot):
            sampler._chain.take_slot(self._slots, slot)
        elif self._slots or held is not sampler:
            if self._slots and held and held._chain.has_slot(self._slots, slot):
                held._chain.leave_slot()
            self._put(slot, sampler, width)

    def _put(self, slot: int, sampler: Sampler, width: int) -> None:
        chain = sampler._chain
        chain.check(width, self._vocab_size)
        if (length := chain.length) > self._max_length:
            raise ValueError(
                f"the prompt has {length} tokens, but max_length is {self._max_length}"
            )
        if (wanted := sampler._settings.get("logprobs", -1)) > self._k:
            most = self._k if self._k >= 0 else None
            raise ValueError(
                f"logprobs is {wanted}, but this BatchSampler's max_logprobs is {most}"
            )
        if self._slots:
            if sampler._processors:
                raise NotImplementedError("processors would have to read the logits on the CPU")
            chain.take_slot(self._slots, slot)
        self._samplers[slot] = sampler

    def _alone(self) -> Any:
        return one_thread_at_a_time(self._lock, "BatchSampler")

    def _check_slot(self, slot: int) -> int:
        return check_integer("slot", slot, 0, len(self._samplers) - 1)

    def _sampler_in(self, slot: int) -> Sampler:
        if (sampler := self._samplers[slot]) is None:
            raise ValueError(f"slot {slot} is free: add a request to it first")
        return sampler

    def _check_logits(self, logits: Any, count: int | None) -> None:
        if on_device(logits) != bool(self._slots):
            place = "its GPU" if self._slots else "the CPU, since it was given no device"
            raise ValueError(f"this BatchSampler takes logits on {place}")
        shape = tuple(logits.shape if hasattr(logits, "shape") else Rows(logits).shape)
        if not shape or shape[-1] < self._vocab_size or count not in (None, *shape[-2:-1]):
            raise ValueError(
                f"logits must have a row of at least vocab_size ({self._vocab_size}) for each of "
                f"the slots, got shape {shape}"
            )

    def _read_slots(self, slots: Any, *, distinct: bool) -> Any:
        """The kernels check those that lie on the device."""
        slots = self._read_integers(slots, "slots", -1, len(self._samplers) - 1)
        if slots.ndim != 1 and (distinct or slots.ndim):
            raise ValueError(f"slots must have one axis, got shape {tuple(slots.shape)}")
        if not on_device(slots):
            named = [slot for slot in slots.ravel().tolist() if slot >= 0]
            if len(set(map(self._sampler_in, named))) < len(named) and distinct:
                twice = next(slot for slot in named if named.count(slot) > 1)
                raise ValueError(f"slots names slot {twice} twice")
        return slots

    def _read_integers(self, values: Any, name: str, low: int, high: int) -> Any:
        if on_device(values):
            if not self._slots:
                raise TypeError(f"{name} must be in CPU memory: this BatchSampler has no device")
            return values
        array = np.asarray(values)
        if array.size and array.dtype.kind not in "iu":
            raise TypeError(f"{name} must be integers, got {values!r:.60}")
        for bound in (array.min(), array.max()) if array.size else ():
            check_integer(name, bound, low, high)
        return array.astype(np.int64, order="C")

    def _samplers_for(self, slots: Any) -> tuple[list[Sampler], list[int]]:
        """Also gives the rows of padding and of full slots, from which stand-ins draw."""
        samplers, skipped = [], list[int]()
        for row, slot in enumerate(slots.tolist()):
            sampler = self._samplers[slot] if slot >= 0 else None
            if sampler is None or sampler._chain.length == self._max_length:
                if len(skipped) == len(self._stand_ins):
                    self._stand_ins.append(Sampler(0, temperature=0, vocab_size=self._vocab_size))
                sampler = self._stand_ins[len(skipped)]
                skipped.append(row)
            samplers.append(sampler)
        return samplers, skipped

    def _verify_on_host(
        self, logits: Any, slots: Any, mask: Any, drafts: Any, by_ratio: bool, draft_logits: Any
    ) -> Any:
        samplers, skipped = self._samplers_for(slots)
        if drafts.ndim == 2 and len(drafts) == len(samplers):
            room = np.array([self._max_length - each._chain.length for each in samplers], np.int64)
            room[skipped] = 0
            drafts = np.where(np.arange(drafts.shape[1]) + 1 < room[:, None], drafts, -1)
        chains = [each._chain for each in samplers]
        found = verify_chains(chains, logits, drafts, by_ratio, draft_logits, mask, "mark")
        for row, sampler in enumerate(samplers):
            drawn = found[row][found[row] >= 0].tolist()
            # It has met a bad row if it stops at a draft token that ends nothing.
            stops_early = drawn == drafts[row, : len(drawn)].tolist() and not (
                drawn and drawn[-1] in sampler._settings.get("end_tokens", ())
            )
            if stops_early or row in skipped:
                sampler.rewind(len(drawn))
                found[row] = -1
        return found

    def _edit(self, slots: Any, values: Any, name: str, low: int, high: int) -> None:
        rewinds = name == "count"
        with self._alone():
            slots = self._read_slots(slots, distinct=False)
            values = self._read_integers(values, name, low, high)
            shapes = {tuple(each.shape) for each in (slots, values) if each.ndim} or {(1,)}
            if len(shapes) > 1 or values.ndim > 1:
                raise ValueError(
                    f"{name} must be an integer or have one for each of the slots, "
                    f"got shapes {tuple(values.shape)} and {tuple(slots.shape)}"
                )
            ((count,),) = shapes
            # The kernel repeats a scalar that lies on the device.
            slots, values = (
                each if on_device(each) else np.resize(each, count) for each in (slots, values)
            )
            if self._slots:
                return self._slots.edit(count, slots, values, rewinds)
            pairs = zip(slots.tolist(), values.tolist(), strict=True)
            edits = [(slot, value) for slot, value in pairs if slot >= 0 and value >= 0]
            totals: dict[int, int] = {}
            for slot, value in edits:
                totals[slot] = totals.get(slot, 0) + (value if rewinds else 1)
            for slot, total in totals.items():
                chain = self._sampler_in(slot)._chain
                most = chain.steps if rewinds else self._max_length - chain.length
                if total > most:
                    has = "has drawn" if rewinds else "has room for"
                    raise ValueError(f"slot {slot} {has} {most} tokens, not {total}")
            for slot, value in edits:
                sampler = self._sampler_in(slot)
                (sampler.rewind if rewinds else sampler.accept)(value)
