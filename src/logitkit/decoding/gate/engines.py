"""An engine and its drafter as the two ways of generating that the gate compares."""

from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from logitkit.checks import check_integer
from logitkit.decoding.gate.generators import Generators
from logitkit.decoding.gate.plan import Plan
from logitkit.decoding.generation import generate, stream
from logitkit.decoding.prompt import tokenize_prompt
from logitkit.engine import LONGEST_DRAFT, Engine, Feed, clear_cache
from logitkit.kernels import filter_logits, to_host

DRAFT_LENGTH = 3

Row = NDArray[np.floating[Any]]


def checked_length(draft_length: int | None) -> int:
    if draft_length is None:
        return DRAFT_LENGTH
    return check_integer("draft_length", draft_length, 1, LONGEST_DRAFT)


def engine_generators(engine: Engine, draft: Any, plan: Plan, length: int) -> Generators:
    if draft is None:
        raise TypeError('the draft must be an engine or "lookup", got None')
    drafting: dict[str, Any] = {"draft": draft, "draft_rule": plan.rule, "draft_length": length}
    for prompt in plan.prompts:
        stream(engine, prompt, **drafting)  # It checks its arguments, and runs nothing.
    return Generators(
        plain=partial(generate, engine),
        drafted=partial(generate, engine, **drafting),
        logits=partial(_stepwise_logits, engine),
        batch_effect=partial(_batch_effect, engine, length),
        repeating={"reuse_prompt": True},
    )


def _stepwise_logits(engine: Engine, prompt: Any, text: Sequence[int]) -> Iterator[Row]:
    start, _ = tokenize_prompt(engine, prompt)
    return _rows(engine, start, text, len(start), 1)


def _batch_effect(
    engine: Engine, draft_length: int, prompt: Any, text: Sequence[int], index: int
) -> float:
    """The most that a logit near `text[index]` moves, over the batches that drafting makes."""
    start, _ = tokenize_prompt(engine, prompt)
    size = draft_length + 1
    # A row comes before each token, so a text that ended at `index` needs one more to get it.
    text = [*text, 0][: max(index + 1, min(index + size, len(text)))]

    def last_rows(first: int, step: int) -> Row:
        return np.array(deque(_rows(engine, start, text, first, step), maxlen=2 * size))

    single = last_rows(len(start), 1)
    worst = 0.0
    # The first draft is checked after the prompt, with its last token, or with all of it.
    for first in (len(start), len(start) - 1, len(start) + size - 1):
        for step in {2, size}:
            batched = last_rows(first, step)
            moved = single != batched  # Not a plain subtraction: both may be -inf.
            worst = max(worst, float(np.abs(single[moved] - batched[moved]).max(initial=0)))
    return worst


def _rows(
    engine: Engine, prompt: list[int], text: Sequence[int], first: int, step: int
) -> Iterator[Row]:
    """The row before each token of `text`, from a feed of `first` tokens and then of `step`."""
    tokens = [*prompt, *text[:-1]]
    clear_cache(engine)
    for low, high in pairwise(sorted({0, *range(first, len(tokens), step), len(tokens)})):
        outputs = max(0, high - max(low, len(prompt) - 1))
        rows = engine.feed([Feed(0, tokens[low:high], outputs)])
        for row in range(outputs):
            yield to_host(filter_logits(rows[row])).reshape(-1)[: engine.vocab_size]
