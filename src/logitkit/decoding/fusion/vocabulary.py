"""Whether models mean the same by each token id."""

import re
from collections.abc import Iterable

from logitkit.checks import bounded_list
from logitkit.engine import Engine
from logitkit.token_text import pieces_of

_MAX_ENGINES = 1024  # LK_MAX_BUFFERS
# Converters fill a padded output layer with nothing, or with such names.
_PADDING = re.compile(rb"|\[PAD\d+\]")


def list_engines(engines: Iterable[Engine]) -> list[Engine]:
    if not isinstance(engines, Iterable) or isinstance(engines, str):
        raise TypeError(f"engines must be a list of engines, got {type(engines).__name__}")
    listed = bounded_list(engines, "engines", _MAX_ENGINES)
    if not listed:
        raise ValueError("engines must hold at least one engine")
    for engine in listed:
        if not isinstance(engine, Engine):
            raise TypeError(f"engines must come from logitkit.load, got {type(engine).__name__}")
    return listed


def incompatibility(engines: Iterable[Engine]) -> str | None:
    """Why these engines cannot be fused or compared, or None if they can.

    Their tokens are compared byte for byte. They may differ in padding.
    """
    first, *others = dict.fromkeys(list_engines(engines))
    ours = pieces_of(first) if others else []
    for other in others:
        if (theirs := pieces_of(other)) == ours:
            continue
        for token in range(max(len(ours), len(theirs))):
            one, another = (each[token] if token < len(each) else b"" for each in (ours, theirs))
            if one != another and not (_PADDING.fullmatch(one) and _PADDING.fullmatch(another)):
                return (
                    f"token {token} is {_show(one)} in {first.name}, "
                    f"but {_show(another)} in {other.name}"
                )
    return None


def _show(piece: bytes) -> str:
    return repr(piece.decode(errors="backslashreplace")) if piece else "absent"
