"""An engine's cache, kept in step with the texts that continue one prompt."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile
from typing import NamedTuple
from weakref import WeakKeyDictionary

from logitkit.decoding.fusion import provenance_of
from logitkit.engine import Engine, Feed, clear_cache
from logitkit.kernels import Rows


class _LastRun(NamedTuple):
    """How a run left an engine, and how many of sequence 0's tokens the next may keep."""

    version: int
    reusable: int


_LAST_RUN: WeakKeyDictionary[Engine, _LastRun] = WeakKeyDictionary()


class Cache:
    """Making one takes the engine over. It feeds whatever part of a text the engine lacks."""

    def __init__(self, engine: Engine, prompt: Sequence[int], *, reuse: bool) -> None:
        self._engine, self._prompt = engine, prompt
        # A fusion's member may see a prompt of its own, which must start over with a new text.
        self._is_fusion = provenance_of(engine).method != "single"
        self._reusable = len(prompt) - 1 if self._is_fusion else engine.context_length
        self.forgets = False
        """Whether stepping back has cost more tokens than were asked for."""
        if shared := self._shared_length() if reuse else 0:
            for sequence in range(1, engine.max_sequences):
                engine.truncate(sequence, 0)
            self._lengths = {0: engine.truncate(0, shared)}
        else:
            clear_cache(engine)
            self._lengths = {0: 0}
        self._note_change()

    def __len__(self) -> int:
        return self._lengths[0]

    def prefill(self) -> None:
        """Evaluate the prompt but for its last token."""
        if tokens := self._prompt[len(self) : -1]:
            self._feed([Feed(0, tokens, 0)])

    def feed(self, texts: Mapping[int, list[int]], draft: Sequence[int] = ()) -> Rows:
        """For each sequence, the rows after its text and after each token of the draft."""
        if self._is_fusion and len(self) < len(self._prompt) < len(texts.get(0, ())):
            # A fusion takes all before the first output for the prompt.
            self._feed([Feed(0, self._prompt[len(self) :])])
        return self._feed(
            [
                Feed(sequence, [*text[self._lengths[sequence] :], *draft], 1 + len(draft))
                for sequence, text in texts.items()
            ]
        )

    def fork(self, target: int) -> None:
        self._engine.fork(0, target)
        self._lengths[target] = len(self)
        # Sequences that grow together mix their cells, and logits depend on the cells' order.
        self._reusable = len(self._prompt) - 1
        self._note_change()

    def keep(self, sequence: int, length: int) -> None:
        if length < self._lengths[sequence]:
            self.check_unused()
            self._lengths[sequence] = self._engine.truncate(sequence, length)
            self.forgets |= self._lengths[sequence] < length
            self._note_change()

    def check_unused(self) -> None:
        if self._engine.version != self._version:
            raise RuntimeError(
                "the engine was used for something else while this stream was paused: "
                "finish one stream before the next, or load an engine for each"
            )

    def _feed(self, feeds: list[Feed]) -> Rows:
        self.check_unused()
        rows = self._engine.feed(feeds)
        for feed in feeds:
            self._lengths[feed.sequence] += len(feed.tokens)
        self._note_change()
        return rows

    def _note_change(self) -> None:
        self._version = self._engine.version
        _LAST_RUN[self._engine] = _LastRun(self._version, self._reusable)

    def _shared_length(self) -> int:
        """The prompt's last token is always evaluated, for its row."""
        engine, left = self._engine, _LAST_RUN.get(self._engine)
        if left is None or left.version != engine.version or provenance_of(engine).fallbacks:
            return 0
        return common_length(engine.tokens(0)[: left.reusable], self._prompt[:-1])


def common_length(first: Iterable[int], second: Iterable[int]) -> int:
    """The length of their common prefix."""
    return sum(1 for _ in takewhile(bool, map(operator.eq, first, second)))
