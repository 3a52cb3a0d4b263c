"""The private parts of a library that logitkit relies on, and the error when one has gone."""

import inspect
from collections.abc import Iterable
from typing import NamedTuple


class PrivateApi(NamedTuple):
    package: str
    version: str
    oldest: str
    newest_tested: str

    def require(self, owner: object, *names: str) -> None:
        for name in names:
            if not hasattr(owner, name):
                label = getattr(owner, "__name__", type(owner).__name__)
                raise self.unsupported(f"it has no {label}.{name}")

    def require_parameters(
        self, owner: type, method: str, names: Iterable[str], *, only: bool
    ) -> None:
        """With `only`, a further parameter is refused too: it would be an option without effect."""
        self.require(owner, method)
        found = inspect.signature(getattr(owner, method)).parameters.keys() - {"self"}
        if odd := set(names) ^ found if only else set(names) - found:
            cause = f"{owner.__name__}.{method} differs in its parameter {min(odd)!r}"
            raise self.unsupported(cause)

    def unsupported(self, cause: str) -> RuntimeError:
        versions = f">={self.oldest},<={self.newest_tested}"
        return RuntimeError(
            f"logitkit cannot attach to {self.package} {self.version}: {cause}. "
            f'Install a tested version: pip install "{self.package}{versions}"'
        )
