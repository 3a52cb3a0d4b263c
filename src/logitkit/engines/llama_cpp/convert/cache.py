"""Converted models on disk."""

import os
import re
import shutil
import sys
from contextlib import AbstractContextManager
from pathlib import Path

from filelock import FileLock, Timeout

from logitkit.engines.llama_cpp.cache_folder import cache_folder, digest, file_mark
from logitkit.engines.llama_cpp.convert.checkpoint import SMALL_FILES, Checkpoint, weight_files

DEFAULT_WEIGHT_TYPE = "q8_0"
_CONVERTER_VERSION = 2  # Raise it when the same source would be written differently.


def converted(
    folder: Path, name: str, weight_type: str | None, cache_dir: str | os.PathLike[str] | None
) -> Path:
    """The GGUF of a safetensors folder, made now unless the cache has it."""
    weight_type = weight_type or DEFAULT_WEIGHT_TYPE
    cache = cache_folder(cache_dir)
    label = re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)[:80]
    stem = f"{label}-{weight_type}-{digest(str(folder.resolve()))}"
    target = cache / f"{stem}-{_fingerprint(folder)}.gguf"
    if target.exists():
        return target

    checkpoint = Checkpoint(folder, name)
    cache.mkdir(parents=True, exist_ok=True)
    with _acquire(FileLock(cache / f"{stem}.lock"), name):
        if target.exists():
            return target
        # One name for every attempt, so that killed conversions do not pile up.
        partial = cache / f"{stem}.partial"
        try:
            checkpoint.write_gguf(partial, weight_type)
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            partial.replace(target)
        except OSError as error:
            if error.filename not in (None, str(partial)):
                raise  # It is about a source file, and names it.
            raise OSError(
                f"cannot write the conversion of {name} to {cache}: {_cause(error, cache)}"
            ) from error
        finally:
            partial.unlink(missing_ok=True)
        for outdated in set(cache.glob(f"{stem}-*.gguf")) - {target}:
            outdated.unlink()
    return target


def _cause(error: OSError, folder: Path) -> str:
    """NumPy reports a short write without its errno."""
    free = shutil.disk_usage(folder).free
    return error.strerror or f"no space left, or a quota is used up ({free // 10**6} MB free)"


def _acquire(lock: FileLock, name: str) -> AbstractContextManager[object]:
    try:
        return lock.acquire(blocking=False)
    except Timeout:
        print(f"Waiting for another process to convert {name}", file=sys.stderr)
        return lock.acquire()


def _fingerprint(folder: Path) -> str:
    files = [folder / name for name in SMALL_FILES if (folder / name).exists()]
    marks = dict.fromkeys(map(file_mark, files + weight_files(folder)))
    return digest((_CONVERTER_VERSION, list(marks)))
