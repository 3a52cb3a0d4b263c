"""Checking a draft against the target's logits."""

from collections.abc import Sequence
from typing import Any, Literal, overload

import numpy as np

from logitkit.checks import bounded_list, check_choice
from logitkit.kernels import on_device, verify_chains
from logitkit.sampler.sampler import Sampler

Rule = Literal["coupled", "ratio"]


@overload
def verify(
    sampler: Sampler, logits: Any, tokens: Any, *, rule: Rule = ..., draft_logits: Any = None
) -> list[int]: ...
@overload
def verify(
    sampler: Sequence[Sampler],
    logits: Any,
    tokens: Any,
    *,
    rule: Rule = ...,
    draft_logits: Any = None,
) -> list[list[int]]: ...
def verify(
    sampler: Sampler | Sequence[Sampler],
    logits: Any,
    tokens: Any,
    *,
    rule: Rule = "coupled",
    draft_logits: Any = None,
) -> Any:
    """Record and return the accepted start of a draft, and one token more.

    Args:
        sampler: The target's, or one for each sequence of a batch. All its stages apply at each
            position, and the result ends at one of its `end_tokens`.
        logits: The target's rows before each draft token and after the last: [K + 1, V], or
            [B, K + 1, V].
        tokens: The draft: [K], or [B, K] with -1 after a shorter one.
        rule: "coupled" accepts a token if it is the target's own draw, so the text is that of plain
            sampling. "ratio" accepts with probability min(1, p / q).
        draft_logits: For "ratio", [K, V] or [B, K, V]: logits whose plain softmax is the q that
            each token was drawn from. None says that the tokens were certain.

    If it raises, no sampler has changed. For logits on a GPU, the result is an array there, [K + 1]
    or [B, K + 1], padded with -1. A sequence that needed a refused row gets -1 throughout.
    """
    check_rule(rule, draft_logits)
    single = isinstance(sampler, Sampler)
    samplers = bounded_list(sampler, "sampler") if isinstance(sampler, Sequence) else [sampler]
    for each in samplers:
        if not isinstance(each, Sampler):
            raise TypeError(f"sampler must be a Sampler or a list of them, got {each!r:.60}")
        check_verifiable(each)
    drafts = read_drafts(tokens, logits)
    chains = [each._chain for each in samplers]
    found = verify_chains(
        chains, logits, drafts[None] if single else drafts, rule == "ratio", draft_logits
    )
    if on_device(logits):
        return found[0] if single else found
    texts = [[token for token in row if token >= 0] for row in found.tolist()]
    return texts[0] if single else texts


def check_rule(rule: Rule, draft_logits: Any) -> None:
    check_choice("rule", rule, Rule)
    if rule == "coupled" and draft_logits is not None:
        raise ValueError(
            'draft_logits is for rule="ratio": the coupled rule needs no probabilities'
        )


def check_verifiable(sampler: Sampler) -> None:
    if sampler._processors or "logprobs" in sampler._settings:
        raise ValueError(
            "verify takes no Sampler with processors or logprobs: for the coupled rule, call "
            "sample on each row until a token differs from the draft's"
        )


def read_drafts(tokens: Any, logits: Any) -> Any:
    if isinstance(tokens, range):
        tokens = bounded_list(tokens, "tokens")
    drafts = tokens if on_device(logits) and on_device(tokens) else np.asarray(tokens)
    if not on_device(drafts) and drafts.size and not np.can_cast(drafts.dtype, np.int64):
        raise TypeError(f"tokens must be token ids, got {drafts.dtype}")
    return drafts
