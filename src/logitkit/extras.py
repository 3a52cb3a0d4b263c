"""Naming the extra that brings a missing package."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f'{error.name} is not installed: in the logitkit clone, run pip install ".[{extra}]"',
            name=error.name,
        ) from error
