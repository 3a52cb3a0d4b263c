"""The forced tokens of a user's Lark grammar.

llguidance's lexer is greedy, so in `/=+/ "=>"` it forces "=" for ever. Its own search for forced
text would never return, and not see Ctrl-C. This one is bounded.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from llguidance import LLMatcher

    from logitkit.constraints.tokenizer import Vocabulary

_LONGEST_RUN = 256


class FiniteLark(str):
    """A grammar of logitkit's own, in which all forced text ends."""


def may_force_forever(form: Mapping[str, Any]) -> bool:
    return form.get("lark") is not None and not isinstance(form["lark"], FiniteLark)


def find_forced_tokens(matcher: LLMatcher, vocabulary: Vocabulary) -> list[int]:
    """Text is forced for as long as one byte may come next, and no special token."""
    ids, run = vocabulary.bytes_and_specials, b""
    probe = matcher
    while len(run) < _LONGEST_RUN:
        words = np.frombuffer(probe.compute_bitmask(), np.uint32)
        allowed = ids[(words[ids >> 5] >> (ids & 31)) & 1 == 1].tolist()
        if len(allowed) != 1 or vocabulary.tokenizer.is_special_token(allowed[0]):
            break
        probe = probe if run else matcher.deep_copy()
        probe.consume_token(allowed[0])
        run += vocabulary.tokenizer.decode_bytes(allowed)
    if not run:
        return []
    if probe.is_stopped():
        tokens = vocabulary.tokenizer.tokenize_bytes(run)
    else:  # The last bytes may yet merge with what the model chooses next.
        tokens, _ = vocabulary.tokenizer.tokenize_partial(run)
    return tokens[: matcher.validate_tokens(tokens)]
