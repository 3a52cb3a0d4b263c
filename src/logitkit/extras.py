"""Naming the extra that brings a missing package, and the release that an old one lacks."""

import re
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


def require_version(package: str, installed: str, oldest: str) -> None:
    """Before any of it is used: an older release fails in ways that do not say why."""
    if _release(installed) < _release(oldest):
        raise ImportError(
            f"logitkit needs {package} {oldest} or newer, but {installed} is installed: "
            f'run pip install "{package}>={oldest}"'
        )


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]
