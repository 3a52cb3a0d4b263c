"""Writing to the terminal."""

import json
import math
import os
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, NoReturn

from logitkit.extras import needs_extra

if TYPE_CHECKING:
    from tqdm import tqdm


def printable(text: str, keep: str = "") -> str:
    """With invisible characters escaped, but for `keep`: a file must not command the terminal."""
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)


def say(message: object) -> None:
    print(f"logitkit: {printable(str(message))}", file=sys.stderr)


def write(text: str, *, flush: bool = False) -> None:
    try:
        sys.stdout.buffer.write(text.encode())
        if flush:
            sys.stdout.flush()
    except OSError as error:
        # Python flushes standard output at exit, and would report its failure once more.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise type(error)(f"cannot write to standard output: {error.strerror}") from error


def write_texts(texts: list[str]) -> None:
    """Each ends its last line, and a rule stands between two."""
    write("---\n".join(text if text.endswith("\n") else text + "\n" for text in texts))


def progress_bar(unit: str, shown: bool | None) -> "tqdm[NoReturn]":
    """On standard error. With None, it shows if that is a terminal."""
    with needs_extra("llama"):
        from tqdm import tqdm
    return tqdm(unit=f" {unit}", leave=False, disable=None if shown is None else not shown)


def to_json(fields: Mapping[str, object]) -> str:
    return json.dumps(_finite(fields), allow_nan=False)


def _finite(value: object) -> object:
    """JSON has neither infinity nor NaN."""
    if isinstance(value, Mapping):
        return {name: _finite(each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
