"""One engine's cache, while windows pass through it."""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

from logitkit.decoding.scoring.windows import even_chunks
from logitkit.engine import Engine, Feed, Headed, clear_cache
from logitkit.kernels import Rows
from logitkit.kernels.head import TiledHead

_WORKING, _SPARE = 0, 1


class Hidden(NamedTuple):
    """Rows of logits that have not been computed."""

    head: TiledHead
    states: Any


class Reader:
    """Feeds a window's unscored start once, however many windows in a row begin with it."""

    def __init__(self, engine: Engine, *, whole_rows: bool) -> None:
        self.engine = engine
        # By its class: a wrapper that changes `feed` and passes on all else has other logits.
        headed = not whole_rows and issubclass(type(engine), Headed)
        self._head = cast(Headed, engine).output_head() if headed else None
        self._prefix: list[int] = []
        self._has_spare = False
        self._version: int | None = None

    def start(self, prefix: list[int], *, shared: bool) -> None:
        """Make the cache hold `prefix`. With `shared`, it is likely to be wanted again."""
        engine = self.engine
        if not (prefix and prefix == self._prefix[: len(prefix)] and self._step_back(len(prefix))):
            clear_cache(engine)
            if prefix:
                for low, high in even_chunks(0, len(prefix), engine.max_outputs):
                    engine.feed([Feed(_WORKING, prefix[low:high], 0)])
            self._prefix = prefix
            self._has_spare = shared and bool(prefix) and engine.max_sequences > _SPARE
            if self._has_spare:
                engine.fork(_WORKING, _SPARE)
        self._version = engine.version

    def feed(self, tokens: Sequence[int], outputs: int, used: int) -> Rows | Hidden:
        """The first `used` of the last `outputs` positions."""
        if self.engine.version != self._version:
            raise RuntimeError(
                f"{self.engine.name} was used for something else while it was scoring: "
                "load an engine for each use (a fusion uses those of its members)"
            )
        feeds = [Feed(_WORKING, tokens, outputs)]
        rows = (
            Hidden(self._head, cast(Headed, self.engine).feed_hidden(feeds)[:used])
            if self._head
            else self.engine.feed(feeds)[:used]
        )
        self._version = self.engine.version
        return rows

    def _step_back(self, length: int) -> bool:
        if self.engine.version != self._version:
            return False
        if self.engine.truncate(_WORKING, length) == length:
            self._has_spare &= length == len(self._prefix)
            self._prefix = self._prefix[:length]
            return True
        if has_spare := self._has_spare and length == len(self._prefix):
            self.engine.fork(_SPARE, _WORKING)  # A recurrent model cannot step back.
        return has_spare
