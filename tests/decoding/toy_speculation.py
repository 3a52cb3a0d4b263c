"""Plain and speculative sampling of a Markov chain in NumPy alone, with faults to plant."""

import numpy as np

VOCAB = 8
_random = np.random.default_rng(5)
TARGET = _random.normal(0, 1.2, (VOCAB, VOCAB))
DRAFT = TARGET + _random.normal(0, 1.2, (VOCAB, VOCAB))


def distribution(logits, temperature, top_k=None, top_p=None):
    order = np.argsort(-logits, kind="stable")[: (top_k if temperature else 1)]
    weights = np.exp((logits[order] - logits[order[0]]) / (temperature or 1))
    weights *= weights.cumsum() - weights < (top_p or 2) * weights.sum()
    return np.bincount(order, weights / weights.sum(), len(logits))


def race(weights, noise):
    return int(np.argmax(weights / noise))


def plain(prompt, *, seed, max_tokens, table=TARGET, **settings):
    text = [0]
    for noise in np.random.default_rng(seed).exponential(size=(max_tokens, VOCAB)):
        text.append(race(distribution(table[text[-1]], **settings), noise))
    return text[1:]


def speculative(
    prompt, *, seed, max_tokens, rule, fault=None, table=TARGET, draft=DRAFT, **settings
):
    """A chain's rows depend on one token, so it can draft and verify a token at a time."""
    random = np.random.default_rng(seed)
    text, accepted = [0], 0
    for noise in random.exponential(size=(max_tokens, VOCAB)):
        p, q = (distribution(rows[text[-1]], **settings) for rows in (table, draft))
        guess = race(q, noise)
        coin = np.exp(-noise[guess]) if fault == "tests with the draft's noise" else random.random()
        if fault == "always accepts":
            token = guess
        elif rule == "coupled":
            token = race(p, noise)
        elif coin * q[guess] < p[guess]:
            token = guess
        else:
            rest = p if fault == "resamples from p" else np.maximum(p - q, 0)
            fresh = random.exponential(size=VOCAB)
            token = race(rest, noise if fault == "resamples with the draft's noise" else fresh)
        accepted += token == guess
        text.append(token)
    return {"tokens": text[1:], "accepted": accepted, "rejections": max_tokens - accepted}
