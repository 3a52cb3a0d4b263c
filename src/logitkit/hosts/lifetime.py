"""How long a host's engine, and the rows that it lends, may be used."""

import threading
from typing import Generic, TypeVar

from logitkit.engine import check_integer
from logitkit.kernels import Rows

Parts = TypeVar("Parts")


class HostEngine(Generic[Parts]):
    """`parts` is all that keeps the model's memory alive, so dropping it closes the engine."""

    name: str
    max_sequences: int
    _closed_state = "is closed"

    def __init__(self, parts: Parts) -> None:
        self._open_parts: Parts | None = parts
        self._rows: Rows | None = None
        self._lock = threading.RLock()  # Two threads in one llama.cpp context would crash.

    def close(self) -> None:
        with self._lock:
            self._expire_rows()
            self._open_parts = None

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
