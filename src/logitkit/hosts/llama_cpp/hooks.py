"""The private parts of llama-cpp-python that logitkit leans on, and the error when one has gone."""

import inspect
from collections.abc import Iterable

import llama_cpp

SUPPORTED = "llama-cpp-python>=0.3.38,<0.4"


def require(owner: object, *names: str) -> None:
    for name in names:
        if not hasattr(owner, name):
            label = getattr(owner, "__name__", type(owner).__name__)
            raise _unsupported(f"it has no {label}.{name}")


def require_parameters(owner: type, method: str, names: Iterable[str], *, only: bool) -> None:
    """With `only`, a further parameter is refused too: it would be an option without effect."""
    require(owner, method)
    found = inspect.signature(getattr(owner, method)).parameters.keys() - {"self"}
    if odd := set(names) ^ found if only else set(names) - found:
        raise _unsupported(f"{owner.__name__}.{method} differs in its parameter {min(odd)!r}")


def _unsupported(cause: str) -> RuntimeError:
    return RuntimeError(
        f"logitkit cannot attach to llama-cpp-python {llama_cpp.__version__}: {cause}. "
        f'Install a supported version: pip install "{SUPPORTED}"'
    )
