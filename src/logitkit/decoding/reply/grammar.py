"""Which tokens a reply may take next: a free thought within its budget, and then the constraint."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any

import numpy as np

from logitkit.constraints.constraint import Bitmask, Constraint, bitmask_of
from logitkit.decoding.arrays import read_token
from logitkit.decoding.reply.thinking import Phase, Thinking
from logitkit.decoding.sampling import sample_token
from logitkit.engine import Grammar
from logitkit.sampler import Sampler

if TYPE_CHECKING:
    from logitkit.decoding.reply.format import ReplyFormat


class ReplyGrammar:
    """The state of one text. `grammar` is the answer's, and sees none of the thought."""

    def __init__(self, form: ReplyFormat, grammar: Grammar | None) -> None:
        self._form, self._grammar = form, grammar
        self._thinking = form.thinking
        self._thought_length = 0
        self._markup: list[int] = []
        if form.tags and form.thinking:
            self._queue_markup(None, form.thinking)

    def forced_token(self) -> int | None:
        """The next token, if the model has no choice."""
        if self._markup:
            return self._markup[0]
        if not (self._is_answering and isinstance(self._grammar, Constraint)):
            return None
        if forced := self._grammar.forced_tokens:
            return forced[0]
        return self._form.end_token if self._grammar.is_finished else None

    @property
    def is_finished(self) -> bool:
        """Whether the answer is complete, and only an end token may follow."""
        grammar = self._grammar
        return self._is_answering and isinstance(grammar, Constraint) and grammar.is_finished

    def sample(self, sampler: Sampler, row: Any) -> int:
        """Draw a token, and move past it."""
        if self._is_answering:
            return sample_token(sampler, row, self._grammar)
        token = read_token(sampler.sample(row, mask=self.bitmask()))
        self.accept(token)
        return token

    def bitmask(self) -> Bitmask:
        size, tags, thinking = self._form.vocab_size, self._form.tags, self._thinking
        if self._markup:
            return bitmask_of(self._markup[:1], size)
        if self._grammar is None:
            return ~bitmask_of((), size)
        if tags is None or thinking is None or thinking.phase is Phase.ANSWER:
            return _bitmask(self._grammar, size)
        if thinking.phase is Phase.THOUGHT:  # The text must not end before its answer.
            return ~bitmask_of(self._form.end_tokens, size)
        markup = [tags.start] if thinking.phase is Phase.START else []
        markup += tags.newlines if thinking.takes_newline else []
        return _bitmask(self._grammar, size) | bitmask_of(markup, size)

    def accept(self, token: int) -> None:
        part: Phase | None = Phase.ANSWER
        if before := self._thinking:
            self._thinking, part = before.after(self._form.piece(token))
            self._thought_length += part is Phase.THOUGHT
            self._markup = self._markup[1:]
            self._queue_markup(before.phase, self._thinking)
        if part is Phase.ANSWER and self._grammar:
            self._grammar.accept(token)

    def copy(self) -> ReplyGrammar:
        other = copy.copy(self)
        other._grammar = self._grammar and copy.copy(self._grammar)
        return other

    @property
    def _is_answering(self) -> bool:
        return self._thinking is None or self._thinking.phase is Phase.ANSWER

    def _queue_markup(self, before: Phase | None, now: Thinking) -> None:
        """Headers are written for the model, so that the answer comes right after one thought."""
        tags, budget = self._form.tags, self._form.reasoning_budget
        assert tags is not None
        if now.phase is Phase.START and tags.answer_header:
            self._markup = [tags.start]
        elif now.phase is Phase.HEADER and before is not Phase.HEADER:
            self._markup = tags.thought_header if before is Phase.START else tags.answer_header
        elif now.phase is Phase.THOUGHT and budget is not None and self._thought_length >= budget:
            self._markup = [tags.end]


def _bitmask(grammar: Grammar, vocab_size: int) -> Bitmask:
    if isinstance(grammar, Constraint):
        return grammar.bitmask()
    allowed = np.pad(grammar.allowed(None), (0, -vocab_size % 32))
    return np.packbits(allowed, bitorder="little").view(np.uint32)
