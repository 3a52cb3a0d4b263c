"""Texts and their context, as tokens."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from logitkit.checks import bounded_list, check_tokens
from logitkit.decoding.request import Prompt, tokenize_prompt
from logitkit.decoding.scoring.result import Ids
from logitkit.decoding.spelling import spell
from logitkit.engine import Engine

Text = str | Sequence[int] | Ids


class Passage(NamedTuple):
    """A text after its context. `sizes` has the number of bytes in each of the text's tokens."""

    context: Ids
    text: Ids
    sizes: Ids

    @property
    def length(self) -> int:
        return len(self.context) + len(self.text)

    def cut(self, start: int, end: int) -> list[int]:
        """A stretch of the context and the text, joined."""
        shift = len(self.context)
        own = self.text[max(start - shift, 0) : max(end - shift, 0)]
        return [*self.context[start:end].tolist(), *own.tolist()]


def listed(value: object, name: str, forms: str) -> list[Any]:
    if isinstance(value, Mapping | set | bytes | bytearray) or not isinstance(value, Iterable):
        raise TypeError(f"{name} must be {forms}, got {type(value).__name__}")
    return bounded_list(value, name)


def tokenize_passages(
    engine: Engine, texts: Sequence[Text], context: Prompt | None
) -> list[Passage]:
    """Apart from the context, so that all texts follow the same tokens and their scores compare."""
    space = ""
    if isinstance(context, str) and context[1:].endswith(" ") and all(map(_is_text, texts)):
        # A word's token holds the space before it. After a lone space, any word is improbable.
        context, space = context[:-1], " "
    tokens, is_chat = _tokenize_context(engine, context)
    starts_a_text = is_chat or not any(map(engine.token_bytes, tokens))
    before_ids = np.array(tokens, np.int64)
    before_texts = np.array(tokens or engine.tokenize(""), np.int64)
    return [
        _from_text(engine, before_texts, space + text, starts_a_text)
        if isinstance(text, str)
        else _from_ids(engine, before_ids, check_tokens(text, engine.vocab_size))
        for text in texts
    ]


def _is_text(text: Text) -> bool:
    return isinstance(text, str) and text != ""


def _tokenize_context(engine: Engine, context: Prompt | None) -> tuple[list[int], bool]:
    """Its tokens, and whether it is a chat."""
    if context is None:
        return [], False
    if isinstance(context, str):
        return engine.tokenize(context), False  # Unlike in a prompt, control tokens stay text.
    forms = "a text, a list of token ids or a list of messages"
    return tokenize_prompt(engine, listed(context, "context", forms))


def _from_text(engine: Engine, context: Ids, text: str, starts_a_text: bool) -> Passage:
    if starts_a_text or not text:
        tokens = engine.tokenize(text, start=False)
    else:
        tokens = spell(engine, text, special=False)
    passage = _from_ids(engine, context, tokens)
    if passage.sizes.sum() == len(text.encode()) + 1 and engine.token_bytes(tokens[0])[:1] == b" ":
        passage.sizes[0] -= 1  # The space that SentencePiece puts before a text is none of it.
    return passage


def _from_ids(engine: Engine, context: Ids, tokens: list[int]) -> Passage:
    sizes = {token: len(engine.token_bytes(token)) for token in set(tokens)}
    return Passage(
        context,
        np.array(tokens, np.int64),
        np.fromiter(map(sizes.__getitem__, tokens), np.int64, len(tokens)),
    )
