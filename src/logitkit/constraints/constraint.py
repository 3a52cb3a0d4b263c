"""Where one text stands in a constraint."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypedDict, Unpack

import numpy as np
from numpy.typing import NDArray

from logitkit.checks import check_integer, check_tokens, one_thread_at_a_time
from logitkit.constraints.forcing import find_forced_tokens, may_force_forever
from logitkit.engine import JsonSchema, Tokenizer
from logitkit.extras import needs_extra

Bitmask = NDArray[np.uint32]


class ConstraintOptions(TypedDict, total=False):
    """The form that a text must have. Give one of these."""

    json_schema: JsonSchema | None
    regex: str | None
    choices: Iterable[str] | None
    lark: str | None


class Constraint:
    """The start of a text that follows a JSON schema, a regex, a list of choices or a Lark grammar.

    It needs no model: only `vocab_size`, `end_tokens`, `tokenize` and `token_bytes`. The
    `end_tokens` given here may end a complete text too. What cannot be enforced raises ValueError.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        end_tokens: Iterable[int] = (),
        **form: Unpack[ConstraintOptions],
    ) -> None:
        with needs_extra("constraints"):
            from logitkit.constraints.compiling import compile_matcher
            from logitkit.constraints.tokenizer import vocabulary_of

        self._tokenizer = tokenizer  # llguidance calls it back, through a weak reference.
        self._vocab_size = tokenizer.vocab_size
        ends = tokenizer.end_tokens.union(check_tokens(end_tokens, self._vocab_size, "end_tokens"))
        self._vocabulary = vocabulary_of(tokenizer, ends)
        self._matcher = compile_matcher(self._vocabulary.tokenizer, form)
        self._may_force_forever = may_force_forever(form)
        self._end_tokens = ends
        self._forced: list[int] | None = None
        self._lock = threading.Lock()

    @property
    def forced_tokens(self) -> list[int]:
        """The tokens that must come next, whatever the model says. They need no draw."""
        if self._forced is None:
            with self._checked_call():
                self._forced = (
                    find_forced_tokens(self._matcher, self._vocabulary)
                    if self._may_force_forever
                    else self._matcher.compute_ff_tokens()
                )
        return list(self._forced)

    @property
    def is_finished(self) -> bool:
        """Whether the text is complete, and only an end token may follow."""
        with self._checked_call():
            return self._matcher.is_stopped()

    def bitmask(self) -> Bitmask:
        """The tokens that may come next, as a `mask` for the kernels and the Sampler."""
        if forced := self.forced_tokens:
            return bitmask_of(forced[:1], self._vocab_size)
        with self._checked_call():
            words = -(-self._vocab_size // 32)  # llguidance may give one more.
            return np.frombuffer(self._matcher.compute_bitmask(), np.uint32, words)

    def allowed(self, tokens: NDArray[np.int64] | None, /) -> NDArray[np.bool_]:
        """Which of these tokens may come next; None asks about the whole vocabulary."""
        bits = np.unpackbits(self.bitmask().view(np.uint8), None, self._vocab_size, "little")
        ids = slice(None) if tokens is None else check_tokens(tokens, self._vocab_size)
        return bits.view(np.bool_)[ids]

    def accept(self, token: int) -> None:
        """Move past a token. One that cannot continue the text raises, and changes nothing."""
        token = check_integer("a token id", token, 0, self._vocab_size - 1)
        with self._checked_call():
            if token in self._end_tokens:
                fits = self._matcher.is_accepting()
            else:
                fits = self._matcher.try_consume_tokens([token]) == 1
        if not fits:
            raise ValueError(f"the constraint does not allow token {token} here")
        # A forced run is kept whole, so that it is spelt alike when it is drawn token by token.
        forced = self._forced or []
        self._forced = forced[1:] if len(forced) > 1 and forced[0] == token else None

    def copy(self) -> Constraint:
        """A constraint that goes on from the same place."""
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        with self._checked_call():
            other._matcher, other._lock = self._matcher.deep_copy(), threading.Lock()
        return other

    __copy__ = copy

    @contextmanager
    def _checked_call(self) -> Iterator[None]:
        """llguidance reports a failure by allowing only an end token, so each call is checked."""
        with one_thread_at_a_time(self._lock, "constraint"):
            yield
            if self._matcher.is_error():
                cause = self._matcher.get_error().partition("\n")[0]
                raise ValueError(f"the constraint cannot go on: {cause:.200}")


def bitmask_of(tokens: Iterable[int], vocab_size: int) -> Bitmask:
    mask = np.zeros(-(-vocab_size // 32), np.uint32)
    for token in tokens:
        mask[token >> 5] |= 1 << (token & 31)
    return mask
