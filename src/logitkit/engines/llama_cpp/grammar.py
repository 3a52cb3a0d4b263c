"""A GBNF grammar, run by llama.cpp. It checks every token, because llama.cpp aborts on bad ones."""

import ctypes
import re
import textwrap
import threading
from typing import Any

import llama_cpp
import numpy as np
from llama_cpp.llama_grammar import LlamaGrammar
from numpy.typing import NDArray

from logitkit.checks import check_integer, one_thread_at_a_time
from logitkit.engine import MAX_GRAMMAR_CHARACTERS
from logitkit.engines.llama_cpp.gbnf import left_recursive_rule, parenthesize_token_sets
from logitkit.engines.llama_cpp.native import Handle, first_cause, native_call, printed_errors
from logitkit.engines.llama_cpp.vocabulary import Vocabulary

_CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])
# After these first bytes, a lower second one spells a character in more bytes than UTF-8 permits.
# llama.cpp lets such a U+0000 pass anywhere, and then throws when it is accepted.
_LEAST_SECOND_BYTE = {b"\xe0": b"\xa0", b"\xf0": b"\x90"}


class Grammar:
    """See `logitkit.engine.Grammar`."""

    def __init__(self, vocabulary: Vocabulary, source: object) -> None:
        self._vocabulary = vocabulary
        self._handle = _parse(vocabulary, source)
        self._least_piece = b""
        self._lock = threading.Lock()  # Two threads in one grammar would crash.

    def allowed(self, tokens: NDArray[np.int64] | None, /) -> NDArray[np.bool_]:
        size = self._vocabulary.vocab_size
        ids = np.arange(size) if tokens is None else np.array(tokens)
        if ids.size and not 0 <= ids.min() <= ids.max() < size:
            raise ValueError(f"token ids must be from 0 to {size - 1}")
        with one_thread_at_a_time(self._lock, "grammar"):
            return self._test(ids)

    def accept(self, token: int) -> None:
        token = check_integer("a token id", token, 0, self._vocabulary.vocab_size - 1)
        with one_thread_at_a_time(self._lock, "grammar"):
            if not self._test(np.array([token]))[0]:
                raise ValueError(f"the grammar does not allow token {token} here")
            llama_cpp.llama_sampler_accept(self._handle.pointer, token)
            self._least_piece = _LEAST_SECOND_BYTE.get(self._piece(token)[-1:], b"")

    def __copy__(self) -> "Grammar":
        other = object.__new__(Grammar)
        with one_thread_at_a_time(self._lock, "grammar"):
            clone = llama_cpp.llama_sampler_clone(self._handle.pointer)
            handle = Handle(clone).own(llama_cpp.llama_sampler_free)
            vars(other).update(vars(self), _handle=handle, _lock=threading.Lock())
        return other

    def _test(self, ids: NDArray[np.int64]) -> NDArray[np.bool_]:
        candidates = np.zeros(len(ids), _CANDIDATE)
        candidates["id"] = ids
        records = (llama_cpp.llama_token_data * len(ids)).from_buffer(candidates.data)
        array: Any = ctypes.byref(llama_cpp.llama_token_data_array(records, len(ids), -1, False))
        llama_cpp.llama_sampler_apply(self._handle.pointer, array)
        legal: NDArray[np.bool_] = candidates["logit"] == 0
        if self._least_piece:
            legal[legal] = [
                self._piece(token) >= self._least_piece for token in ids[legal].tolist()
            ]
        return legal

    def _piece(self, token: int) -> bytes:
        return self._vocabulary.token_bytes(token, special=True)


def gbnf_of(grammar: object) -> str:
    if isinstance(grammar, LlamaGrammar):
        grammar = grammar._grammar
    if not isinstance(grammar, str):
        raise TypeError(
            f"grammar must be GBNF text or a LlamaGrammar, got {type(grammar).__name__}"
        )
    return grammar


def _parse(vocabulary: Vocabulary, grammar: object) -> Handle:
    source = gbnf_of(grammar).removeprefix("\ufeff")
    if not source.strip():
        raise ValueError("invalid grammar: it is empty")
    if len(source) > MAX_GRAMMAR_CHARACTERS:
        raise ValueError(f"invalid grammar: it has over {MAX_GRAMMAR_CHARACTERS} characters")
    if "\0" in source:
        raise ValueError(r"invalid grammar: it holds a NUL character (write \x00)")
    if rule := left_recursive_rule(source):
        raise ValueError(f"invalid grammar: the rule {rule!r} is left-recursive")
    text = parenthesize_token_sets(source).encode()
    with native_call() as errors, printed_errors() as printed:
        if pointer := llama_cpp.llama_sampler_init_grammar(vocabulary.pointer, text, b"root"):
            return Handle(pointer).own(llama_cpp.llama_sampler_free)
        reason = re.search(r"error parsing grammar: (.*)", printed())
    cause = textwrap.shorten(reason[1], 200) if reason else first_cause(errors)
    raise ValueError(f"invalid grammar: {cause}")
