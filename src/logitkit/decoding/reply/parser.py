"""Token bytes in; reasoning, text and tool calls out."""

from __future__ import annotations

import copy
from typing import Any, NamedTuple

from logitkit.decoding.reply.thinking import Phase, Thinking
from logitkit.decoding.reply.tools import CallReader
from logitkit.decoding.text import TextStream


class Delta(NamedTuple):
    """What a step adds to a reply's reasoning, and to its text."""

    reasoning: str
    text: str


class ReplyParser:
    """Stop strings end only the answer. Text that may be a tool call is held back until the end."""

    def __init__(
        self, answer: TextStream, thinking: Thinking | None, reader: CallReader | None
    ) -> None:
        self.calls: list[tuple[str, dict[str, Any]]] = []
        self.has_thought = False
        self._answer, self._thinking, self._reader = answer, thinking, reader
        self._thought = TextStream()
        self._before_calls = TextStream([reader.opening] if reader else [])
        self._held = ""

    @property
    def stopped(self) -> bool:
        return self._answer.stopped

    def push(self, piece: bytes, *, last: bool = False) -> Delta:
        """What this piece makes final. The last piece releases what was held back."""
        part: Phase | None = Phase.ANSWER
        reasoning = ""
        if self._thinking:
            self._thinking, part = self._thinking.after(piece)
            self.has_thought |= part is Phase.THOUGHT
            is_over = last or part is not Phase.THOUGHT
            reasoning = self._thought.push(piece if part is Phase.THOUGHT else b"", last=is_over)
        text = self._answer.push(piece if part is Phase.ANSWER else b"", last=last)
        if self._reader:
            released = self._before_calls.push(text.encode())
            self._held = (self._held + text)[len(released) :]
            if self._held and (last or self.stopped):
                rest, self.calls = self._reader.read(self._held)
                released, self._held = released + rest, ""
            text = released
        return Delta(reasoning, text)

    def copy(self) -> ReplyParser:
        other = copy.copy(self)
        other._answer, other._thought = self._answer.copy(), self._thought.copy()
        other._before_calls = self._before_calls.copy()
        return other
