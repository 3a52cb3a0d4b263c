"""Texts and their context, as tokens."""

import functools
import operator
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import accumulate, takewhile
from typing import Any, NamedTuple

import numpy as np

from logitkit.checks import bounded_list, check_tokens
from logitkit.decoding.prompt import Prompt, refuse_chat_options, tokenize_prompt
from logitkit.decoding.scoring.result import Ids
from logitkit.engine import ChatOptions, Engine, UnencodableError
from logitkit.token_text import puts_space_before_texts, tokenize_mid_text

Text = str | Sequence[int] | Ids


class TokenizedText(NamedTuple):
    """A text after its context. `sizes` has the number of bytes in each of the text's tokens."""

    context: Ids
    text: Ids
    sizes: Ids

    @property
    def length(self) -> int:
        return len(self.context) + len(self.text)

    def cut(self, start: int, end: int) -> list[int]:
        """A chunk of the context and the text, joined."""
        shift = len(self.context)
        own = self.text[max(start - shift, 0) : max(end - shift, 0)]
        return [*self.context[start:end].tolist(), *own.tolist()]


def listed(value: object, name: str, forms: str) -> list[Any]:
    if isinstance(value, Mapping | set | bytes | bytearray) or not isinstance(value, Iterable):
        raise TypeError(f"{name} must be {forms}, got {type(value).__name__}")
    return bounded_list(value, name)


class TextTokenizer:
    """Texts in a row that have the same context share its tokens."""

    def __init__(self, engine: Engine, chat: ChatOptions) -> None:
        self._engine, self._chat = engine, chat
        self._last: tuple[object, _Context] | None = None

    def tokenize(self, text: Text, context: Prompt | None) -> TokenizedText:
        before = self.read_context(context)
        if isinstance(text, str):
            return before.followed_by(text)
        return _from_ids(self._engine, before.ids, check_tokens(text, self._engine.vocab_size))

    def read_context(self, context: Prompt | None) -> "_Context":
        if self._last is None or not _is_same(self._last[0], context):
            with naming("context"):
                self._last = context, _Context(self._engine, context, self._chat)
        return self._last[1]


def _is_same(first: object, second: object) -> bool:
    return first is second or (type(first) is type(second) in (str, list) and first == second)


@contextmanager
def naming(name: str | None) -> Iterator[None]:
    try:
        yield
    except UnencodableError as error:
        raise UnencodableError(f"{name}: {error}") if name else error from None


class _Context:
    """What comes before the texts.

    Its end is tokenised together with each text, since tokens depend on what follows them: a blank
    line is one token at the end of a text, and two before a word.
    """

    def __init__(self, engine: Engine, context: Prompt | None, chat: ChatOptions) -> None:
        self._engine = engine
        self._text = context if isinstance(context, str) else None
        self._is_chat, self._continues = False, bool(chat.get("continue_final_message"))
        if context is None or isinstance(context, str):
            refuse_chat_options(chat)
        if isinstance(context, str):
            tokens = engine.tokenize(context)  # Unlike in a prompt, special tokens stay text.
        elif context is None:
            tokens = []
        else:
            forms = "a text, a list of token ids or a list of messages"
            tokens, self._is_chat = tokenize_prompt(
                engine, listed(context, "context", forms), **chat
            )
        self.ids = np.array(tokens, np.int64)
        self._tokens = tokens or engine.tokenize("")
        self._is_blank = not any(map(engine.token_bytes, self._tokens))
        self._arrays: dict[tuple[int, ...], Ids] = {}

    def followed_by(self, text: str) -> TokenizedText:
        engine = self._engine
        alone = engine.tokenize(text, start=False)
        if not text or self._is_blank:
            return self._passage(len(self._tokens), [], alone, text)
        if self._is_chat:
            return self._answered_by(text, alone)
        if self._text is not None:
            joined = self._joined(0, engine.tokenize(self._text + text), text)
            if joined and len(joined.context):  # Else nothing would predict the first token.
                return joined
        return self._passage(
            len(self._tokens), [], tokenize_mid_text(engine, text, special=False), text
        )

    def _answered_by(self, text: str, alone: list[int]) -> TokenizedText:
        """Only the end of the template is read again, since markers in messages must stay text."""
        engine, start = self._engine, len(self._tokens) - 1
        adds_space = puts_space_before_texts(engine) and not self._continues
        while start > 0 and engine.token_bytes(self._tokens[start]).isspace():
            start -= 1
        for first in (start, start + 1):
            tail = b"".join(map(engine.token_bytes, self._tokens[first:])).decode(errors="replace")
            if not tail or (not tail[-1].isspace() and adds_space):
                break  # The answer starts as a text does.
            with suppress(UnencodableError):
                if tokenize_mid_text(engine, tail, special=False) == self._tokens[first:] and (
                    joined := self._joined(
                        first, tokenize_mid_text(engine, tail + text, special=False), text
                    )
                ):
                    return joined
        tokens = tokenize_mid_text(engine, text, special=False) if self._continues else alone
        return self._passage(len(self._tokens), [], tokens, text)

    def _joined(self, start: int, tokens: list[int], text: str) -> TokenizedText | None:
        """`tokens` are those of the context from `start` on, and of the text.

        The text begins with the first that holds a byte which the context lacks. Comparing bytes,
        and not counting them, holds under a normaliser too.
        """
        same = common_length(self._tokens[start:], tokens)
        rest, tokens = self._tokens[start + same :], tokens[same:]
        piece_of = functools.cache(self._engine.token_bytes)
        pieces = list(map(piece_of, tokens))
        boundary = common_length(b"".join(map(piece_of, rest)), b"".join(pieces))
        first = bisect_right(list(accumulate(map(len, pieces))), boundary)
        if first == len(tokens):
            return None
        return self._passage(start + same, tokens[:first], tokens[first:], text)

    def _passage(self, kept: int, more: list[int], tokens: list[int], text: str) -> TokenizedText:
        """After `kept` tokens of the context, and `more`. Passages share equal contexts."""
        if (key := (kept, *more)) not in self._arrays:
            self._arrays[key] = np.array(self._tokens[:kept] + more, np.int64)
        tokenized = _from_ids(self._engine, self._arrays[key], tokens)
        # The space that SentencePiece puts before a text is none of it.
        if kept == len(self._tokens) and tokenized.sizes.sum() == len(text.encode()) + 1:
            tokenized.sizes[0] -= self._engine.token_bytes(tokens[0]).startswith(b" ")
        return tokenized


def common_length(first: Iterable[int], second: Iterable[int]) -> int:
    """The length of their common prefix."""
    return sum(1 for _ in takewhile(bool, map(operator.eq, first, second)))


def _from_ids(engine: Engine, context: Ids, tokens: list[int]) -> TokenizedText:
    sizes = {token: len(engine.token_bytes(token)) for token in set(tokens)}
    return TokenizedText(
        context,
        np.array(tokens, np.int64),
        np.fromiter(map(sizes.__getitem__, tokens), np.int64, len(tokens)),
    )
