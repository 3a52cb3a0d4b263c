"""The file of `--output`, which a later run takes up where the last one ended."""

import fcntl
import json
import os
from array import array
from contextlib import suppress
from pathlib import Path
from typing import Any

from logitkit.cli.terminal import to_json

_START = b'{"line": '
_MOST_LINES = 2**28


class ResultsFile:
    """Each result is one line, written whole. Only a last line that was cut short is ever lost."""

    def __init__(self, path: Path) -> None:
        self._path, self._file = path, path.open("a+b")
        self._digests = array("Q")  # By the number of the input's line; 0 if it has no result.
        self.count = self.failures = 0
        self._runs: set[str] = set()
        try:
            self._lock()
            self._read()
        except BaseException:
            self.close()
            raise

    def check_run(self, digest: str) -> None:
        if self._runs - {digest}:
            raise ValueError(
                f"{self._path} has results of another model or other options: give a new --output, "
                "or delete that file"
            )

    def has(self, line: int, digest: str) -> bool:
        """Whether this line of the input has its result. That of another request raises."""
        known = self._digests[line] if line < len(self._digests) else 0
        if known and known != int(digest, 16):
            raise ValueError(
                f"{self._path} has a result for line {line} that came from another request: "
                "give a new --output, or delete that file"
            )
        return bool(known)

    def append(self, record: dict[str, Any]) -> None:
        self._file.write(to_json(record).encode() + b"\n")
        self._file.flush()

    def close(self) -> None:
        self._file.close()

    def _lock(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"another run is writing to {self._path}") from None

    def _read(self) -> None:
        self._file.seek(0)
        for number, data in enumerate(self._file, 1):
            is_whole = self._take(data) or not data.strip()
            if is_whole and not data.endswith(b"\n"):
                self._file.write(b"\n")
            elif not is_whole:
                if data.endswith(b"\n") or not _START.startswith(data[: len(_START)]):
                    raise ValueError(
                        f"{self._path}, line {number} is no result of logitkit generate, so the "
                        "file is left as it is: give a new --output"
                    )
                self._file.truncate(self._file.seek(-len(data), os.SEEK_END))

    def _take(self, data: bytes) -> bool:
        with suppress(ValueError, OverflowError, RecursionError):
            match record := json.loads(data):
                case {"line": int(line), "request": str(request)} if 0 < line < _MOST_LINES:
                    run, digest = request.split("-")
                    self._runs.add(run)
                    self._digests.frombytes(bytes(8 * max(line + 1 - len(self._digests), 0)))
                    self._digests[line] = int(digest, 16)
                    self.count += 1
                    self.failures += bool(record.get("error"))
                    return True
        return False
