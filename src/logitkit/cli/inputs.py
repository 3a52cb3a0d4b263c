"""Text from files and standard input."""

import codecs
import io
import json
import select
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, cast

STANDARD_INPUT = "-"
_MAX_CHARACTERS = _MAX_LINE_BYTES = 2**24
_MAX_SKIPPED_BYTES, _READ_SIZE = 2**28, 2**16
_PATIENCE = 0.2  # Seconds after which a pipe's writer is taken to wait for the results so far.


def name_of(file: str) -> str:
    return "standard input" if file == STANDARD_INPUT else file


def open_input(file: str) -> BinaryIO:
    return standard_input() if file == STANDARD_INPUT else Path(file).open("rb")


def standard_input() -> BinaryIO:
    if sys.stdin is None:
        raise ValueError("cannot read standard input: it is closed")
    return sys.stdin.buffer


def read_text(source: BinaryIO, name: str) -> str:
    return _checked(io.TextIOWrapper(source, "utf-8-sig").read, name)


def read_lines(source: BinaryIO, name: str) -> Iterator[str]:
    """Each line as soon as it is there, without its end. The limit holds for each."""
    readline = io.TextIOWrapper(source, "utf-8-sig").readline
    while line := _checked(readline, f"a line of {name}"):
        yield line.removesuffix("\n")


def read_json_lines(source: BinaryIO, name: str) -> Iterator[tuple[int, Any] | None]:
    """Each line's number, and its value or a ValueError. None comes before a wait for a pipe."""
    is_empty, number = True, 0
    for raw in _raw_lines(source):
        if raw is None:
            yield None
            continue
        place = f"{name}, line {(number := number + 1)}"
        if isinstance(raw, int):
            is_empty, error = False, ValueError(f"{place} has over {_MAX_LINE_BYTES} bytes")
            if raw > _MAX_SKIPPED_BYTES:  # It may never end.
                yield None
                raise error
            yield number, error
        elif data := raw.removeprefix(codecs.BOM_UTF8).rstrip():
            is_empty = False
            yield number, _parsed(data, place)
    if is_empty:
        raise ValueError(f"{name} is empty")


def _raw_lines(source: BinaryIO) -> Iterator[bytes | int | None]:
    """Each line, or the size of one that is too long. None comes before a wait for a pipe."""
    newlines, line, size = io.IncrementalNewlineDecoder(None, translate=True), bytearray(), 0
    while size <= _MAX_SKIPPED_BYTES:
        if not (source.seekable() or select.select([source], [], [], _PATIENCE)[0]):
            yield None
        data = cast(io.BufferedReader, source).read1(_READ_SIZE)
        # Latin-1 keeps the bytes, so that those which are not UTF-8 spoil their own line alone.
        text = newlines.decode(data.decode("latin-1"), final=not data)
        for index, part in enumerate(text.encode("latin-1").split(b"\n")):
            if index:
                yield size if size > _MAX_LINE_BYTES else bytes(line)
                line, size = bytearray(), 0
            if (size := size + len(part)) <= _MAX_LINE_BYTES:
                line += part
        if not data:
            break
    yield size if size > _MAX_LINE_BYTES else bytes(line)


def _parsed(data: bytes, place: str) -> Any:
    try:
        return json.loads(line := data.decode())
    except UnicodeDecodeError as error:
        return ValueError(f"{place} is not UTF-8: {error}")
    except json.JSONDecodeError as error:
        hint = "; each record must be whole on one line" if error.pos == len(line) else ""
        return ValueError(f"{place} is not JSON: {error.msg} (column {error.colno}){hint}")
    except (ValueError, RecursionError) as error:
        return ValueError(f"{place}: {error}")


def _checked(read: Callable[[int], str], name: str) -> str:
    try:
        text = read(_MAX_CHARACTERS + 1)
    except UnicodeDecodeError as error:
        raise ValueError(f"{name} is not UTF-8: {error}") from error
    if "\0" in text:  # As UTF-16 without a BOM has, which may well decode.
        raise ValueError(f"{name} is not UTF-8 text: it has NUL bytes")
    if len(text) > _MAX_CHARACTERS:
        raise ValueError(f"{name} has over {_MAX_CHARACTERS} characters")
    return text


def read_file(path: Path) -> str:
    with path.open("rb") as file:
        return read_text(file, str(path))
