"""What a sampler's history does to a row, found by looking through all of it."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from logitkit.reference.contract import Floats

Tokens = Sequence[int]


def _window_start(history: Tokens, size: int) -> int:
    return 0 if size < 0 else max(len(history) - size, 0)


def _ends_with(history: Tokens, ending: Tokens) -> bool:
    return len(ending) <= len(history) and list(history[len(history) - len(ending) :]) == [*ending]


def penalise(y: Floats, history: Tokens, prompt_length: int, temperature: float, s: Any) -> None:
    """Offsets are scaled because y is still to be divided by the temperature so far."""
    start = max(_window_start(history, s.penalty_window), 0 if s.penalize_prompt else prompt_length)
    counts = Counter(history[max(start, prompt_length) if s.prompt_repetition_only else start :])
    for token in set(history[start:]) - set(s.penalty_exempt):
        if token < len(y):
            r = s.repetition_penalty
            y[token] = y[token] / r if y[token] > 0 else y[token] * r
            if counts[token]:
                y[token] -= (counts[token] * s.frequency_penalty + s.presence_penalty) * temperature


def dry(y: Floats, history: Tokens, temperature: float, s: Any) -> None:
    window = list(history[_window_start(history, s.dry_window) :])
    breakers = [
        (start, start + len(breaker))
        for breaker in s.dry_breakers
        for start in range(len(window))
        if window[start : start + len(breaker)] == [*breaker]
    ]
    since_breaker = len(window) - max(breakers, default=(0, 0))[1]
    longest: dict[int, int] = {}
    for end, token in enumerate(window):
        length = 0
        while length < min(end, since_breaker) and window[end - length - 1] == window[-length - 1]:
            length += 1
        longest[token] = max(longest.get(token, 0), length)
    # llama.cpp's limit: the power stays within float32.
    most = int(88.7228391 / math.log(s.dry_base)) if s.dry_base > 1 else 0
    for token, length in longest.items():
        exempt = any([*breaker] == [token] for breaker in s.dry_breakers)
        if length >= s.dry_allowed_length and not exempt and token < len(y):
            exponent = min(length - s.dry_allowed_length, most)
            y[token] -= s.dry_multiplier * s.dry_base**exponent * temperature


def bans(history: Tokens, prompt_length: int, s: Any) -> Iterator[int]:
    if len(history) - prompt_length < s.min_tokens:
        yield from s.end_tokens
    size = s.no_repeat_ngram_size
    ngrams = [history[at : at + size] for at in range(len(history) - size + 1)] if size else []
    yield from (ngram[-1] for ngram in ngrams if _ends_with(history, ngram[:-1]))
    scope = history if s.ban_in_prompt else history[prompt_length:]
    yield from (phrase[-1] for phrase in s.banned_sequences if _ends_with(scope, phrase[:-1]))
