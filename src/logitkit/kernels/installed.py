"""Where the C library lies in an installed package."""

from pathlib import Path

from logitkit.kernels import _ops


def _installed(*parts: str) -> str:
    # An editable install keeps these beside the extension, not beside this file.
    return str(Path(_ops.__file__).parent.parent.joinpath(*parts))


def get_include() -> str:
    """The folder that holds logitkit.h."""
    return _installed("include")


def get_library() -> str:
    """The path of the static C library. CMake's package is in `cmake/logitkit` beside it."""
    return _installed("lib", "liblogitkit.a")
