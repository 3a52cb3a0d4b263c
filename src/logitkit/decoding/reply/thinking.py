"""Telling a model's thought from its answer, token by token."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import NamedTuple

from logitkit.engine import Tokenizer
from logitkit.token_text import lone_token, tokenize_mid_text


class Tags(NamedTuple):
    """`start` and `end` are single tokens. A model with channels names each in a header."""

    start: str
    end: str
    thought_header: str = ""
    answer_header: str = ""
    header_end: str = ""


_KNOWN_TAGS = (
    Tags("<think>", "</think>"),  # Qwen, DeepSeek, SmolLM3, GLM
    Tags("[THINK]", "[/THINK]"),  # Mistral
    Tags("<seed:think>", "</seed:think>"),
    Tags("<|channel>", "<channel|>", "thought\n", header_end="\n"),  # Gemma 4
    Tags(  # gpt-oss
        "<|channel|>",
        "<|end|>",
        "analysis<|message|>",
        "<|start|>assistant<|channel|>final<|message|>",
        "<|message|>",
    ),
)
_NEWLINES = (b"\n", b"\n\n")
_MOST_NEWLINE_TOKENS = 2


class Phase(enum.Enum):
    START = enum.auto()
    HEADER = enum.auto()
    THOUGHT = enum.auto()
    AFTER_THOUGHT = enum.auto()
    ANSWER = enum.auto()


class Thinking(NamedTuple):
    """How far a reply has come."""

    tags: Tags
    phase: Phase
    header: bytes = b""
    newlines: int = 0

    @property
    def takes_newline(self) -> bool:
        """Models set a thought off with newlines, which belong to neither part."""
        between = self.phase in (Phase.START, Phase.AFTER_THOUGHT)
        return between and self.newlines < _MOST_NEWLINE_TOKENS

    def after(self, piece: bytes) -> tuple[Thinking, Phase | None]:
        """The state after a token, and its part: THOUGHT, ANSWER, or None for markup."""
        tags, phase = self.tags, self.phase
        if phase is Phase.ANSWER:
            return self, phase
        if phase in (Phase.HEADER, Phase.THOUGHT) and piece == tags.end.encode():
            return Thinking(tags, Phase.HEADER if tags.answer_header else Phase.AFTER_THOUGHT), None
        if phase is Phase.THOUGHT:
            return self, phase
        if phase is Phase.HEADER:
            header = self.header + piece
            if tags.header_end.encode() not in piece:
                return self._replace(header=header), None
            is_thought = tags.thought_header.removesuffix(tags.header_end).encode() in header
            return Thinking(tags, Phase.THOUGHT if is_thought else Phase.ANSWER), None
        if phase is Phase.START and piece == tags.start.encode():
            return Thinking(tags, Phase.HEADER if tags.header_end else Phase.THOUGHT), None
        if self.takes_newline and piece in _NEWLINES:
            return self._replace(newlines=self.newlines + 1), None
        return Thinking(tags, Phase.ANSWER), Phase.ANSWER


class TagTokens(NamedTuple):
    """A model's tags, and their tokens."""

    tags: Tags
    start: int
    end: int
    thought_header: list[int]
    answer_header: list[int]
    newlines: list[int]

    @classmethod
    def find(cls, tokenizer: Tokenizer) -> TagTokens | None:
        def tokens_of(text: str) -> list[int]:
            return tokenize_mid_text(tokenizer, text, special=True) if text else []

        for tags in _KNOWN_TAGS:
            if (start := lone_token(tokenizer, tags.start)) is not None and (
                end := lone_token(tokenizer, tags.end)
            ) is not None:
                newlines = (lone_token(tokenizer, each.decode()) for each in _NEWLINES)
                return cls(
                    tags,
                    start,
                    end,
                    tokens_of(tags.thought_header),
                    tokens_of(tags.answer_header),
                    [token for token in newlines if token is not None],
                )
        return None

    def state_after(self, prompt: Sequence[int], *, continues: bool) -> Thinking:
        """A template may open the thought for the model, or close it to turn thinking off."""
        tokens = list(prompt)
        while tokens and tokens[-1] in self.newlines:
            tokens.pop()
        if continues:
            last = next((each for each in reversed(tokens) if each in (self.start, self.end)), None)
            is_open = last == self.start and not self.answer_header
            return Thinking(self.tags, Phase.THOUGHT if is_open else Phase.ANSWER)
        opening = [self.start, *(each for each in self.thought_header if each not in self.newlines)]
        if tokens[-len(opening) :] == opening:
            return Thinking(self.tags, Phase.THOUGHT)
        return Thinking(self.tags, Phase.ANSWER if tokens[-1:] == [self.end] else Phase.START)
