"""The verdicts on invariance, kept on disk for each model, build and set of options."""

import json
import os
import platform
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import llama_cpp

from logitkit.engines.llama_cpp.cache_folder import cache_folder, digest, file_mark
from logitkit.engines.llama_cpp.model import has_gpu
from logitkit.engines.llama_cpp.native import native_call

_MEASUREMENT_VERSION = 1  # Raise it when the measurement or the order of cells changes.


def cached_variation(
    model: Path,
    options: object,
    cache_dir: str | os.PathLike[str] | None,
    measure: Callable[[], str | None],
) -> str | None:
    """What `measure` gives. A cache that cannot be read or written only costs that time."""
    libraries = sorted(Path(llama_cpp.llama_cpp._lib._name).parent.iterdir())
    with native_call():
        features = llama_cpp.llama_print_system_info()
    # The features say nothing of a GPU, so such a verdict stays with its machine.
    build = [*map(file_mark, libraries), features, has_gpu() and platform.node()]
    key = digest([_MEASUREMENT_VERSION, str(model.resolve()), file_mark(model), build, options])
    path = cache_folder(cache_dir) / "invariance" / f"{key}.json"
    with suppress(OSError, ValueError):
        match json.loads(path.read_text("utf-8")):
            case {"variation": str() | None as known}:
                return known
    variation = measure()
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"model": str(model), "variation": variation}), "utf-8")
    return variation
