"""Refusing what is not known to convert rightly: a wrong conversion still loads and talks."""

from collections.abc import Mapping, Sequence
from typing import Any

Json = Mapping[str, Any]


class UnsupportedError(ValueError):
    """Says what about a model keeps it from being converted."""


def require(where: str, settings: Json, allowed: Mapping[str, Sequence[object]]) -> None:
    """Each setting must have one of its allowed values. A missing one counts as None."""
    for key, values in allowed.items():
        if settings.get(key) not in values:
            raise UnsupportedError(f"{where} has {key} = {settings.get(key)!r:.200}")
