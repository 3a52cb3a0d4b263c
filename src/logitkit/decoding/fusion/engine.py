"""The Engine that a fusion is."""

import copy
from collections.abc import Callable, Sequence
from typing import NamedTuple, Unpack

import numpy as np
from numpy.typing import NDArray

from logitkit.base_engine import BaseEngine
from logitkit.checks import check_integer
from logitkit.decoding.arrays import check_same_side, checked_token
from logitkit.decoding.fusion.members import Member, context_length, own_prompt_length
from logitkit.decoding.fusion.merging import Merger
from logitkit.engine import (
    ChatOptions,
    Engine,
    Feed,
    Grammar,
    Message,
    cache_size_of,
    check_feeds,
    suppressed_tokens_of,
)
from logitkit.kernels import Rows, argmax, to_host


class Provenance(NamedTuple):
    """What made an engine's logits since its cache was last empty."""

    models: tuple[str, ...]
    method: str
    fallbacks: tuple[str, ...]


def provenance_of(engine: Engine) -> Provenance:
    if isinstance(engine, FusedEngine):
        return engine.provenance
    return Provenance((engine.name,), "single", ())


def engines_in(engine: Engine) -> set[Engine]:
    """The engine, and all whose caches it uses."""
    members = engine.members if isinstance(engine, FusedEngine) else []
    return {engine}.union(*(engines_in(member.engine) for member in members))


class FusedEngine(BaseEngine[list[Member]]):
    """See `logitkit.Engine`. It borrows its members, so closing it leaves them open."""

    def __init__(self, members: Sequence[Member], merger: Merger, fallback: bool) -> None:
        super().__init__(list(members))
        self._active = list(members)
        self._merger, self._fallback = merger, fallback
        self.name = " + ".join(dict.fromkeys(member.engine.name for member in members))
        self.vocab_size = min(member.engine.vocab_size for member in members)
        favoured = [member.engine for member in members if merger.weights[member.weight_index] > 0]
        ends = frozenset().union(*(engine.end_tokens for engine in favoured or [members[0].engine]))
        self.end_tokens = frozenset(token for token in ends if token < self.vocab_size)
        self.bos_token, self.eos_token = (
            getattr(members[0].engine, name, None) for name in ("bos_token", "eos_token")
        )
        suppressed = frozenset().union(*(suppressed_tokens_of(each.engine) for each in members))
        self.suppressed_tokens = frozenset(each for each in suppressed if each < self.vocab_size)
        self.context_length = context_length(members)
        self.max_sequences = min(each.engine.max_sequences // each.slots for each in members)
        self.max_outputs = min(each.engine.max_outputs // each.slots for each in members)
        self.size = sum(member.engine.size for member in members)
        self.cache_size = min(cache_size_of(each.engine) // each.slots for each in members)
        self.own_prompt_length = own_prompt_length(members)
        self.invariant = all(each.engine.invariant for each in members)
        self.provenance = Provenance((), merger.mode, ())
        self._cached: list[list[int]] = [[] for _ in range(self.max_sequences)]
        self._prompt_lengths: list[int | None] = [None] * self.max_sequences
        self._changes = 0
        self._member_versions: dict[Engine, int] = {}

    def __repr__(self) -> str:
        return f"<fusion of {self.name}>"

    @property
    def version(self) -> int:
        return self._changes + sum(member.engine.version for member in self.members)

    @property
    def fallbacks(self) -> tuple[str, ...]:
        """Why members are left out now. An empty cache brings them back."""
        return self.provenance.fallbacks if any(self._cached) else ()

    @property
    def _vocabulary(self) -> Engine:
        return self._first

    def tokenize_chat(
        self, messages: Sequence[Message], **options: Unpack[ChatOptions]
    ) -> list[int]:
        return self._first.tokenize_chat(messages, **options)

    def _gbnf_grammar(self, gbnf: str | None) -> Grammar:
        return _Trimmed(self._first.grammar(gbnf), self.vocab_size)

    def tokens(self, sequence: int) -> list[int]:
        return list(self._cached[self._check_sequence(sequence)])

    def feed(self, feeds: Sequence[Feed]) -> Rows:
        with self._lock:
            feeds = check_feeds(self, feeds, [len(tokens) for tokens in self._cached])
            self._reset_if_empty()
            self._expire_rows()
            parts: dict[int, Rows] = {}
            try:
                self._on_each_engine(
                    lambda engine, members: parts.update(self._feed(engine, members, feeds))
                )
                self._rows = rows = self._merge(parts)
            except BaseException:
                for feed in feeds:
                    self._undo(feed.sequence)
                raise
            for sequence, tokens, outputs in feeds:
                self._cached[sequence] += tokens
                if outputs and self._prompt_lengths[sequence] is None:
                    self._prompt_lengths[sequence] = len(self._cached[sequence]) - outputs + 1
            return rows

    def fork(self, source: int, target: int) -> None:
        with self._lock:
            source, target = self._check_sequence(source), self._check_sequence(target)

            def fork(engine: Engine, members: list[Member]) -> None:
                for member in members:
                    engine.fork(member.sequence(source), member.sequence(target))

            try:
                self._on_each_engine(fork)
            except BaseException:
                self._cached[target].clear()
                self._undo(target)
                raise
            self._cached[target] = list(self._cached[source])
            self._prompt_lengths[target] = self._prompt_lengths[source]

    def truncate(self, sequence: int, length: int) -> int:
        with self._lock:
            cached = self._cached[sequence := self._check_sequence(sequence)]
            length = check_integer("length", length, 0, len(cached))
            short = []

            def truncate(engine: Engine, members: list[Member]) -> None:
                for member in members:
                    wanted = member.length(length, self._prompt_lengths[sequence])
                    short.append(engine.truncate(member.sequence(sequence), wanted) < wanted)

            del cached[length:]
            self._on_each_engine(truncate, clearing=not length)
            if length < (self._prompt_lengths[sequence] or 0):
                self._prompt_lengths[sequence] = None
            return self.truncate(sequence, 0) if any(short) else length

    def close(self) -> None:
        with self._lock:
            self._changes = self.version
            super().close()
            self._active, self._member_versions = [], {}

    @property
    def members(self) -> list[Member]:
        return self._open_parts or []

    @property
    def _first(self) -> Engine:
        return (self._active or self._parts)[0].engine

    def _reset_if_empty(self) -> None:
        """A new text gives members that failed another try, and clears what others left in them."""
        if any(self._cached):
            return
        self._active = list(self._parts)
        self.provenance = Provenance((), self._merger.mode, ())
        for sequence in range(self.max_sequences):
            self.truncate(sequence, 0)

    def _on_each_engine(
        self, action: Callable[[Engine, list[Member]], None], *, clearing: bool = False
    ) -> None:
        engines = dict.fromkeys([self._first, *(member.engine for member in self._active)])
        for engine in engines:
            if engine.version != self._member_versions.get(engine) and any(self._cached):
                self._forget_all()
                if not clearing:
                    raise RuntimeError(
                        f"{engine.name} was used outside its fusion, which lost its cache"
                    )
        self._changes += 1
        for engine in engines:
            try:
                action(engine, [member for member in self._active if member.engine is engine])
            except Exception as error:
                self._drop(engine, error)
            finally:
                self._member_versions[engine] = engine.version

    def _forget_all(self) -> None:
        for sequence, cached in enumerate(self._cached):
            cached.clear()
            self._prompt_lengths[sequence] = None

    def _drop(self, engine: Engine, error: Exception) -> None:
        others = [member for member in self._active if member.engine is not engine]
        if not (
            self._fallback and self._merger.can_go_on_with([each.weight_index for each in others])
        ):
            error.add_note(f"It came from the fusion's member {engine.name}.")
            raise error
        self._active = others
        length = max(map(len, self._cached))
        reason = f"{engine.name} failed after {length} tokens: {type(error).__name__}: {error}"
        self.provenance = self.provenance._replace(fallbacks=(*self.provenance.fallbacks, reason))

    def _undo(self, sequence: int) -> None:
        """Takes back what some members were given. If one cannot, all start again."""
        length = len(self._cached[sequence])
        for member in self._active:
            wanted = member.length(length, self._prompt_lengths[sequence])
            try:
                kept = member.engine.truncate(member.sequence(sequence), wanted)
            except Exception:
                kept = -1
            self._member_versions[member.engine] = member.engine.version
            if kept < wanted:
                self._forget_all()
                return
        if not length:
            self._prompt_lengths[sequence] = None

    def _feed(self, engine: Engine, members: list[Member], feeds: list[Feed]) -> dict[int, Rows]:
        """One call for all members on an engine, which batches them."""
        count = sum(feed.outputs for feed in feeds)
        own = [
            member.feed(feed, self._prompt_lengths[feed.sequence] is not None)
            for member in members
            for feed in feeds
        ]
        if any(own):
            rows = engine.feed([feed for feed in own if feed])
        if not count:  # Some members may not have run, so none lends its rows.
            return {
                member.weight_index: Rows(np.empty((0, self.vocab_size), np.float32))
                for member in members
            }
        if self._fallback:  # NaN is a failure too, and must be seen before it is merged.
            for row, token in enumerate(np.ravel(to_host(argmax(rows)))):
                checked_token(token, row)
        return {
            member.weight_index: rows[i * count : (i + 1) * count]
            for i, member in enumerate(members)
        }

    def _merge(self, parts: dict[int, Rows]) -> Rows:
        check_same_side(
            "a fusion", ((each.engine.name, parts[each.weight_index]) for each in self._active)
        )
        models, method, fallbacks = self.provenance
        for member in self._active:
            inner = provenance_of(member.engine)
            models, fallbacks = (*models, *inner.models), (*fallbacks, *inner.fallbacks)
        self.provenance = Provenance(
            tuple(dict.fromkeys(models)), method, tuple(dict.fromkeys(fallbacks))
        )
        return self._merger.merge(
            dict(sorted(parts.items())), self.vocab_size, self.suppressed_tokens
        )


class _Trimmed(NamedTuple):
    """A member's grammar, without that member's extra padding."""

    grammar: Grammar
    vocab_size: int

    def allowed(self, tokens: NDArray[np.int64] | None, /) -> NDArray[np.bool_]:
        verdicts = self.grammar.allowed(tokens)
        return verdicts[: self.vocab_size] if tokens is None else verdicts

    def accept(self, token: int) -> None:
        self.grammar.accept(token)

    def __copy__(self) -> "_Trimmed":
        return _Trimmed(copy.copy(self.grammar), self.vocab_size)
