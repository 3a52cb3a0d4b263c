"""Gives the engine's sequences to jobs, and keeps what they leave for prompts that start alike."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from logitkit.decoding.scheduling.jobs import TokenSequence
from logitkit.engine import (
    LONGEST_DRAFT,
    Engine,
    Feed,
    cache_size_of,
    clear_cache,
    own_prompt_length_of,
)

_WORTH_A_PASS = 2  # A shared BOS is not worth waiting for.

Lengths = NDArray[np.int64]

# The version at which each engine was left, and the prompt length of each of its sequences.
_LEFT: WeakKeyDictionary[Engine, tuple[int, Lengths]] = WeakKeyDictionary()


class PrefixCache:
    """Making one takes the engine over. A slot is one of its sequences: empty, idle or in use."""

    def __init__(self, engine: Engine, *, reuse: bool) -> None:
        self._engine, self.size = engine, cache_size_of(engine)
        self.own_prompt_length = own_prompt_length_of(engine)
        count = engine.max_sequences
        # Each slot's tokens: `_lengths` are evaluated, and those up to `_planned` will be.
        self._tokens = np.zeros((count, 0), np.int32)
        self._lengths, self._planned, self._prompt_lengths = np.zeros((3, count), np.int64)
        self._shared = np.zeros((count, count), np.int64)  # The cells that two slots both hold.
        self._cells = 0
        self._owners: dict[int, TokenSequence] = {}
        self._idle: dict[int, bool] = {}  # Least recently used first; true for a checkpoint.
        self.forgets = False
        """Whether the engine has once been unable to step back."""
        version, prompt_lengths = _LEFT.get(engine, (None, self._prompt_lengths))
        if reuse and version == engine.version:
            self._prompt_lengths[:] = prompt_lengths
            for slot in range(count):
                if tokens := engine.tokens(slot):
                    self._append(slot, tokens)
                    self._idle[slot] = False
        else:
            clear_cache(engine)
        self._note_change()

    @property
    def is_stale(self) -> bool:
        """Whether something else has used the engine."""
        return self._engine.version != self._version

    @property
    def usable_slots(self) -> int:
        """Some are left for checkpoints."""
        count = self._engine.max_sequences
        return count - (max(count // 4, 1) if self.forgets else 0)

    @property
    def free_cells(self) -> int:
        own_prompts = self.own_prompt_length * (len(self._owners) + len(self._idle))
        return self.size - self._cells - own_prompts

    def cells_in_use(self) -> int:
        """Those that no eviction frees. Each is counted for the first slot that holds it."""
        slots = list(self._owners)
        earlier = np.tril(self._shared[slots][:, slots]).max(axis=1, initial=0)
        return int((self._lengths[slots] - earlier).sum())

    def shared_with_running(self, sequence: TokenSequence) -> int:
        return int(self._common_lengths(sequence)[list(self._owners)].max(initial=0))

    def allocate(self, sequence: TokenSequence) -> None:
        """Give it a slot with its longest cached prefix, unless a longer one is on its way."""
        common = self._common_lengths(sequence)
        cached = np.minimum(common, self._lengths)
        whole = np.where(cached == self._lengths, cached, 0)  # These need no step back.
        coming = np.where(common > cached, common, 0)
        if coming.max() - (whole if self.forgets else cached).max() >= _WORTH_A_PASS:
            sequence.shared, leader = int(coming.max()), self._owners[int(coming.argmax())]
            leader.pause = min(leader.pause or sequence.shared, sequence.shared)
            return
        source = int((whole if whole.max() == cached.max() else cached).argmax())
        if whole.any() and (fallback := int(whole.argmax())) in self._idle:
            self._idle[fallback] = self._idle.pop(fallback)  # It serves if `source` cannot.
        slot = self._copy(source, length := int(cached[source]))
        if self._lengths[slot] < length:
            whole[slot] = 0
            if whole.any():
                self._fork(int(whole.argmax()), slot)
            if length - self._lengths[slot] >= _WORTH_A_PASS:
                sequence.checkpoint = length
        self._owners[slot], self._prompt_lengths[slot] = sequence, sequence.prompt_length
        sequence.slot, sequence.computed, sequence.shared = slot, int(self._lengths[slot]), 0
        self._plan(
            slot, sequence.tokens[sequence.computed : len(sequence.tokens) - sequence.outputs]
        )

    def feed(self, feeds: Sequence[Feed]) -> Any:
        try:
            rows = self._engine.feed(feeds)
        except Exception:
            for slot in [*self._owners, *self._idle]:  # Undoing the feed may have cost tokens.
                self._truncate(slot, min(len(self._engine.tokens(slot)), int(self._lengths[slot])))
            for slot, sequence in self._owners.items():
                sequence.computed = int(self._lengths[slot])
            raise
        for slot, tokens, _ in feeds:
            self._append(slot, tokens)
            (sequence := self._owners[slot]).computed += len(tokens)
            if sequence.computed == sequence.checkpoint and len(self._owners) < len(self._lengths):
                self._fork(slot, copy := self._vacate())
                self._idle[copy] = True
        self._note_change()
        return rows

    def trim(self, sequence: TokenSequence) -> None:
        """Drop the tokens that its job has taken back."""
        if (slot := sequence.slot) is not None and sequence.computed < self._lengths[slot]:
            kept = self._truncate(slot, sequence.computed)
            sequence.forgets |= kept < sequence.computed
            sequence.computed = kept

    def free(self, sequence: TokenSequence, *, keep: bool) -> None:
        """With `keep`, its tokens stay until their slot or their cells are needed."""
        if (slot := sequence.slot) is not None:
            del self._owners[slot]
            if keep and self._lengths[slot]:
                self._idle[slot], self._planned[slot] = False, self._lengths[slot]
            else:
                self._truncate(slot, 0)
        sequence.slot, sequence.computed, sequence.checkpoint = None, 0, None

    def evict(self) -> bool:
        """Empty the least recently used idle slot, if there is one."""
        if (slot := next(iter(self._idle), None)) is not None:
            del self._idle[slot]
            self._truncate(slot, 0)
        return slot is not None

    def _common_lengths(self, sequence: TokenSequence) -> Lengths:
        """For each slot, how much it could pass on. Tokens that need a row are always evaluated."""
        width = min(len(sequence.tokens) - sequence.outputs, int(self._planned.max()))
        if not width:
            return np.zeros_like(self._planned)
        differs = self._tokens[:, :width] != np.array(sequence.tokens[:width], np.int32)
        common = np.minimum(np.where(differs.any(1), differs.argmax(1), width), self._planned)
        if self.own_prompt_length:  # It stands for the whole prompt, so no other may go on from it.
            ends, end = self._prompt_lengths, sequence.prompt_length
            within = np.clip(np.minimum(ends, end) - 1, 0, common)
            common = np.where(ends == end, common, within)
        return common

    def _copy(self, source: int, length: int) -> int:
        """A slot for the first `length` tokens of `source`: itself, if it is idle and loses few."""
        if not length:
            return self._vacate()
        slot = source
        if source in self._idle:
            is_checkpoint = self._idle.pop(source)
            is_last = len(self._owners) + 1 == len(self._lengths)
            if not is_last and (is_checkpoint or self._lengths[source] - length > LONGEST_DRAFT):
                self._idle[source] = is_checkpoint
        if source in self._idle or source in self._owners:
            self._fork(source, slot := self._vacate())
        self._truncate(slot, length)
        return slot

    def _vacate(self) -> int:
        """The lowest empty slot, after an eviction if there is none."""
        if len(self._owners) + len(self._idle) == len(self._lengths):
            self.evict()
        slots = range(len(self._lengths))
        return next(slot for slot in slots if slot not in self._owners and slot not in self._idle)

    def _fork(self, source: int, target: int) -> None:
        self._engine.fork(source, target)
        length = self._lengths[target] = self._planned[target] = self._lengths[source]
        self._tokens[target, :length] = self._tokens[source, :length]
        self._prompt_lengths[target] = self._prompt_lengths[source]
        self._shared[target] = self._shared[:, target] = self._shared[source].copy()
        self._shared[source, target] = self._shared[target, source] = length
        self._note_change()

    def _truncate(self, slot: int, length: int) -> int:
        kept = self._engine.truncate(slot, length)
        self.forgets |= kept < length
        shared = self._shared[slot]
        self._cells -= int(self._lengths[slot] - max(kept, shared.max()))
        self._shared[slot] = self._shared[:, slot] = np.minimum(shared, kept)
        self._lengths[slot] = self._planned[slot] = kept
        self._note_change()
        return kept

    def _plan(self, slot: int, tokens: Sequence[int]) -> None:
        start = int(self._lengths[slot])
        if (end := start + len(tokens)) > self._tokens.shape[1]:
            self._tokens = np.pad(self._tokens, [(0, 0), (0, end)])
        self._tokens[slot, start:end] = tokens
        self._planned[slot] = max(self._planned[slot], end)

    def _append(self, slot: int, tokens: Sequence[int]) -> None:
        self._plan(slot, tokens)
        self._lengths[slot] += len(tokens)
        self._cells += len(tokens)

    def _note_change(self) -> None:
        self._version = self._engine.version
        _LEFT[self._engine] = self._version, self._prompt_lengths
