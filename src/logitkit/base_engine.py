"""What all engines share: how long one, its vocabulary and the rows that it lends may be used."""

import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, Generic, Protocol, TypeVar

from logitkit.checks import check_integer, check_tokens
from logitkit.constraints import Constraint
from logitkit.engine import Grammar, JsonSchema
from logitkit.kernels import Rows
from logitkit.token_text import puts_space_before_texts

Parts = TypeVar("Parts")


class Vocabulary(Protocol):
    def tokenize(self, text: str, *, start: bool, special: bool) -> list[int]: ...

    def token_bytes(self, token: int, *, special: bool) -> bytes: ...


class BaseEngine(ABC, Generic[Parts]):
    """`parts` is all that keeps the model's memory alive, so dropping it closes the engine."""

    name: str
    vocab_size: int
    end_tokens: frozenset[int]
    max_sequences: int
    _closed_state = "is closed"

    def __init__(self, parts: Parts) -> None:
        self._open_parts: Parts | None = parts
        self._rows: Rows | None = None
        self._lock = threading.RLock()  # Two threads in one llama.cpp context would crash.
        _ENGINES.add(self)

    def tokenize(self, text: str, *, start: bool = True, special: bool = False) -> list[int]:
        return self._vocabulary.tokenize(text, start=start, special=special)

    def token_bytes(self, token: int, *, special: bool = False) -> bytes:
        token = check_integer("a token id", token, 0, self.vocab_size - 1)
        return self._vocabulary.token_bytes(token, special=special)

    def detokenize(self, tokens: Iterable[int], *, special: bool = False) -> str:
        ids = check_tokens(tokens, self.vocab_size)
        data = b"".join(self.token_bytes(token, special=special) for token in ids)
        text = data.decode(errors="replace")
        return text.removeprefix(" ") if puts_space_before_texts(self) else text

    def grammar(self, gbnf: str | None = None, *, json_schema: JsonSchema | None = None) -> Grammar:
        if json_schema is None:
            return self._gbnf_grammar(gbnf)
        if gbnf is not None:
            raise ValueError("give a grammar or a json_schema, not both")
        return Constraint(self, json_schema=json_schema)

    def close(self) -> None:
        with self._lock:
            self._expire_rows()
            self._open_parts = None

    @property
    @abstractmethod
    def _vocabulary(self) -> Vocabulary: ...

    @abstractmethod
    def _gbnf_grammar(self, gbnf: str | None) -> Grammar: ...

    @property
    def _parts(self) -> Parts:
        if (parts := self._open_parts) is None:
            raise ValueError(f"the engine for {self.name} {self._closed_state}")
        return parts

    def _expire_rows(self) -> None:
        if self._rows is not None:
            self._rows.expire()
            self._rows = None

    def _check_sequence(self, sequence: int) -> int:
        _ = self._parts
        return check_integer("sequence", sequence, 0, self.max_sequences - 1)


def lock_across_forks() -> threading.Lock:
    """A lock for a module. A fork waits for it, or the child could start with it taken for good."""
    lock = threading.Lock()
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )
    return lock


_ENGINES: weakref.WeakSet[BaseEngine[Any]] = weakref.WeakSet()


def _close_orphans() -> None:
    """The thread that holds a lock is not in the child, and has left that cache half changed."""
    for engine in _ENGINES:
        if engine._lock.acquire(blocking=False):
            engine._lock.release()
        else:
            engine._lock = threading.RLock()
            engine._closed_state = "is closed: another thread was using it when this process forked"
            engine.close()


os.register_at_fork(after_in_child=_close_orphans)
