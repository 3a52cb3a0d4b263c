"""Any Tokenizer as llguidance's."""

import functools
import weakref
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from llguidance import LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from logitkit.engine import Tokenizer
from logitkit.token_text import tokenize_mid_text

_SPECIAL = b"\xff"  # llguidance's prefix for a token that is no text.
_MOST_KEPT = 4


class Vocabulary(NamedTuple):
    tokenizer: LLTokenizer
    bytes_and_specials: NDArray[np.int64]
    """The tokens of one byte, and those that are no text."""


# By tokenizer, and then by end tokens. Making one takes most of a second for a large vocabulary.
_KNOWN: weakref.WeakKeyDictionary[Tokenizer, dict[frozenset[int], Vocabulary]]
_KNOWN = weakref.WeakKeyDictionary()


def vocabulary_of(tokenizer: Tokenizer, end_tokens: frozenset[int]) -> Vocabulary:
    if not end_tokens:
        raise ValueError("a constraint needs an end token, and the model has none: give end_tokens")
    known = _KNOWN.setdefault(tokenizer, {})
    if (found := known.get(end_tokens)) is None:
        adapter = _Adapter(tokenizer, end_tokens)
        slices = LLTokenizer.json_slices()
        found = Vocabulary(
            LLTokenizer(TokenizerWrapper(adapter), eos_token=sorted(end_tokens), slices=slices),
            np.flatnonzero([len(each) == 1 or each[:1] == _SPECIAL for each in adapter.tokens]),
        )
        if len(known) == _MOST_KEPT:
            known.clear()
        known[end_tokens] = found
    return found


class _Adapter:
    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, end_tokens: frozenset[int]) -> None:
        # The garbage collector cannot see through llguidance, so a strong reference would leak.
        self._tokenizer = weakref.proxy(tokenizer)
        self.eos_token_id = min(end_tokens)
        self.tokens = [
            (token not in end_tokens and tokenizer.token_bytes(token))
            or _SPECIAL + (tokenizer.token_bytes(token, special=True) or b"<[%d]>" % token)
            for token in range(tokenizer.vocab_size)
        ]
        self._bytes = {
            piece[0]: token for token, piece in enumerate(self.tokens) if len(piece) == 1
        }
        self._encode = functools.lru_cache(1024)(self._encode_exactly)

    def __call__(self, data: bytes) -> list[int]:
        return self._encode(data)

    def _encode_exactly(self, data: bytes) -> list[int]:
        """llguidance asks how to spell forced text. Tokens that normalise it would not fit."""
        with suppress(ValueError, IndexError):
            tokens = tokenize_mid_text(self._tokenizer, data.decode(), special=False)
            if b"".join(self.tokens[token] for token in tokens) == data:
                return tokens
        return [self._bytes[byte] for byte in data] if self._bytes.keys() >= set(data) else []
