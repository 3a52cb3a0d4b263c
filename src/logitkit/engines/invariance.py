"""Measuring whether an engine's logits depend on how its tokens are batched."""

from collections.abc import Iterator, Sequence
from itertools import cycle

import numpy as np
from numpy.typing import NDArray

from logitkit.engine import LONGEST_DRAFT, Engine, Feed, cache_size_of, clear_cache
from logitkit.kernels import Rows, filter_logits, to_host

_SHORT_CONTEXT = 3
_LONG_CONTEXT = 264  # llama.cpp may split attention another way from 256 tokens on.
_SIZES_WHEN_LONG = (2, 5, 8)
_FREED = 32
_SMALL_MODEL_SIZE, _SMALL_MODEL_STEPS, _FEWEST_STEPS = 2**27, 200, 48

Logits = NDArray[np.float32]


def find_variation(engine: Engine) -> str | None:
    """The first way of feeding that changed a logit, or None. It leaves the cache empty."""
    try:
        for way, logits, expected in _comparisons(engine):
            if not np.array_equal(logits, expected):
                differs = logits != expected
                gap = np.abs(logits[differs] - expected[differs]).max()
                return f"its logits differ by {gap:.2g} between single tokens and {way}"
        return None
    finally:
        clear_cache(engine)


def _comparisons(engine: Engine) -> Iterator[tuple[str, Logits, Logits]]:
    """Cheapest first, since most engines that vary do so at once."""
    width = min(LONGEST_DRAFT + 1, engine.max_outputs, engine.context_length)
    room = max(min(engine.context_length, cache_size_of(engine) - _FREED) - width, 0)
    short, long = min(_SHORT_CONTEXT, room), min(_LONG_CONTEXT, room)
    tokens = np.random.default_rng(0).integers(engine.vocab_size, size=long + width).tolist()

    def one_by_one(start: int, count: int) -> Logits:
        return np.concatenate([_rows(engine, tokens, start + i, 1) for i in range(count)])

    early = one_by_one(short, width)
    for size in range(2, width + 1):
        yield f"a batch of {size}", _rows(engine, tokens, short, size), early[:size]

    clear_cache(engine)
    whole = _rows(engine, tokens, long, width)
    yield "a cached prompt", one_by_one(short, 1), early[:1]

    # Quantisation hides most rounding errors, and shows one only every fifty tokens or so. It
    # then spreads through the cache, so the last rows answer for every token before them.
    held, sizes = short + 1, cycle(range(width, 0, -1))
    while held < long:
        size = min(next(sizes), max(long - _single_steps(engine) - held, 1))
        _rows(engine, tokens, held, size)
        held += size
    late = one_by_one(long, width)
    yield f"a prompt of {len(tokens)}", whole, late
    for size in sorted({min(size, width) for size in (*_SIZES_WHEN_LONG, width)}):
        yield f"a batch of {size} after {long}", _rows(engine, tokens, long, size), late[:size]
    if min(engine.max_sequences, engine.max_outputs) > 1 and long > _FREED:
        yield "a batch of several sequences", _in_company(engine, tokens, width), late


def _in_company(engine: Engine, tokens: list[int], width: int) -> Logits:
    """The last `width` rows, from a fork that is fed beside others, after cells have been freed."""
    clear_cache(engine)
    other, start = tokens[::-1], len(tokens) - width
    engine.feed([Feed(0, other[:_FREED], 0), Feed(1, tokens[: start // 2], 0)])
    engine.fork(1, 0)
    engine.truncate(1, 0)
    engine.feed([Feed(1, other[:_SHORT_CONTEXT], 0), Feed(0, tokens[start // 2 : start], 0)])
    rows = []
    for step, token in enumerate(tokens[start:]):
        # Equal feeds are attended to one by one, and unequal ones together.
        others = min(engine.max_sequences, engine.max_outputs, 2 + step, _FREED // 3) - 1
        feeds = [Feed(i, other[i : i + 1 + step % 2]) for i in range(1, 1 + others)]
        rows.append(_copied(engine.feed([*feeds, Feed(0, [token])])[others:]))
        for feed in feeds:
            engine.truncate(feed.sequence, 0)
    return np.concatenate(rows)


def _single_steps(engine: Engine) -> int:
    """A larger model takes longer over a step, and rounds more numbers in it."""
    return max(int(_SMALL_MODEL_STEPS * (_SMALL_MODEL_SIZE / engine.size) ** 0.5), _FEWEST_STEPS)


def _rows(engine: Engine, tokens: Sequence[int], start: int, count: int) -> Logits:
    """The rows of `count` tokens from `start` on, after as much of the cache as can be kept."""
    kept = engine.truncate(0, min(start, len(engine.tokens(0))))
    return _copied(engine.feed([Feed(0, tokens[kept : start + count], count)]))


def _copied(rows: Rows) -> Logits:
    return to_host(filter_logits(rows, errors="mark"))  # a float copy, whatever the dtype
