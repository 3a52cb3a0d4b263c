"""The folder of converted models and verdicts, and the names of its files."""

import hashlib
import os
from pathlib import Path


def cache_folder(given: str | os.PathLike[str] | None) -> Path:
    shared = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(given or os.environ.get("LOGITKIT_CACHE") or shared / "logitkit").expanduser()


def file_mark(file: Path) -> tuple[str, int, int, int]:
    """Changes when the file does. Unlike mtime, ctime cannot be carried over by a copy."""
    stat = file.stat()
    return file.name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:12]
