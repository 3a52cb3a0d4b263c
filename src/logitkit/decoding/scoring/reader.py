"""A model and perhaps its reference, as one engine for the scheduler to feed."""

from collections.abc import Sequence
from typing import cast

from logitkit.decoding.scoring.reports import Outputs
from logitkit.engine import (
    Engine,
    Feed,
    Headed,
    cache_size_of,
    clear_cache,
    fallbacks_of,
    own_prompt_length_of,
)


class Reader:
    """It has the members of Engine that the scheduler uses, and spares logits where it can."""

    def __init__(self, engines: Sequence[Engine]) -> None:
        self.engines = engines
        self.name = " or ".join(engine.name for engine in engines)
        self.context_length = min(engine.context_length for engine in engines)
        self.max_sequences = min(engine.max_sequences for engine in engines)
        self.max_outputs = min(engine.max_outputs for engine in engines)
        self.cache_size = min(map(cache_size_of, engines))
        self.own_prompt_length = max(map(own_prompt_length_of, engines))
        for engine in engines:  # One may have more sequences than the scheduler clears.
            clear_cache(engine)
        # By its class: a wrapper that changes `feed` and passes on all else has other logits.
        headed = len(engines) == 1 and issubclass(type(engines[0]), Headed)
        self._head = cast(Headed, engines[0]).output_head() if headed else None

    @property
    def version(self) -> int:
        return sum(engine.version for engine in self.engines)

    @property
    def fallbacks(self) -> list[str]:
        return [reason for engine in self.engines for reason in fallbacks_of(engine)]

    def tokens(self, sequence: int) -> Sequence[int]:
        return min((engine.tokens(sequence) for engine in self.engines), key=len)

    def feed(self, feeds: Sequence[Feed]) -> Outputs:
        if self._head:
            return Outputs([cast(Headed, self.engines[0]).feed_hidden(feeds)], self._head)
        return Outputs([engine.feed(feeds) for engine in self.engines])

    def fork(self, source: int, target: int) -> None:
        for engine in self.engines:
            engine.fork(source, target)

    def truncate(self, sequence: int, length: int) -> int:
        kept = {engine.truncate(sequence, length) for engine in self.engines}
        return kept.pop() if len(kept) == 1 else self.truncate(sequence, 0)
