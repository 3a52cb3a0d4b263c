"""The `progress` argument of long calls."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from logitkit.extras import needs_extra

Progress = bool | Callable[[int, int], object] | None


@contextmanager
def reporting(progress: Progress, total: int, unit: str) -> Iterator[Callable[[int], object]]:
    """Gives a function that takes how many more are done."""
    if progress is True:
        with needs_extra("llama"):
            from tqdm import tqdm
        with tqdm(total=total, unit=f" {unit}") as bar:
            yield bar.update
        return
    if not (progress is None or progress is False or callable(progress)):
        raise TypeError(f"progress must be True, False or a function, got {progress!r}")
    done = 0

    def report(count: int) -> None:
        nonlocal done
        done += count
        if progress:
            progress(done, total)

    yield report
