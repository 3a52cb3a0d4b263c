"""Text from files and standard input."""

import io
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

_MAX_CHARACTERS = 2**24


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
