"""Hypothesis strategies for a sampler's settings and history."""

import numpy as np
from hypothesis import strategies as st
from support import strategies

from logitkit.kernels import STAGES

# Histories repeat themselves only if they draw on few tokens.
ALPHABET = 6
tokens = st.integers(0, ALPHABET - 1)
phrases = st.lists(st.lists(tokens, min_size=1, max_size=3), max_size=3)
histories = st.lists(tokens, max_size=30) | st.builds(
    lambda unit, times, tail: unit * times + tail,
    st.lists(tokens, min_size=1, max_size=7),
    st.integers(2, 12),
    st.lists(tokens, max_size=2),
)
windows = st.sampled_from([-1, -1, 0, 1, 3, 8, 20, 600])
shares = st.floats(0.001, 0.999)


def some(**required):
    def with_options(**optional):
        return st.fixed_dictionaries(required, optional=optional)

    return with_options


HISTORY_STAGES = {
    "penalties": some(repetition_penalty=st.sampled_from([1, 0.7, 1.3, 5]))(
        frequency_penalty=st.floats(-1, 2),
        presence_penalty=st.floats(-1, 2),
        penalty_window=windows,
        penalize_prompt=st.booleans(),
        prompt_repetition_only=st.booleans(),
        penalty_exempt=st.lists(tokens, max_size=2),
    ),
    "dry": some(dry_multiplier=st.floats(0.1, 3))(
        dry_base=st.sampled_from([1, 1.05, 1.75, 1e9]),
        dry_allowed_length=st.integers(1, 4),
        dry_window=windows,
        dry_breakers=phrases,
    ),
    "ngrams": some(no_repeat_ngram_size=st.integers(1, 5))(),
    "banned": some(banned_sequences=phrases)(ban_in_prompt=st.booleans()),
    "min_tokens": some(min_tokens=st.integers(0, 9), end_tokens=st.sets(tokens, min_size=1))(),
}
CUT_STAGES = {
    "temperature": some(temperature=st.floats(0.2, 3) | st.sampled_from([0, 0.01, 50]))(),
    "dynatemp": some(dynatemp_range=st.floats(0.1, 2))(dynatemp_exponent=st.floats(0.3, 3)),
    "top_k": some(top_k=st.integers(1, 300))(),
    "top_p": some(top_p=shares)(),
    "min_p": some(min_p=shares | st.floats(1e-6, 0.05))(),
    "typical_p": some(typical_p=shares)(),
    "top_n_sigma": some(top_n_sigma=st.floats(0.1, 5))(),
    "top_h": some(top_h=shares)(),
    "epsilon": some(epsilon_cutoff=st.floats(1e-6, 0.01) | shares)(),
    "eta": some(eta_cutoff=st.floats(1e-6, 0.01) | shares)(),
    "xtc": some(xtc_probability=st.sampled_from([0.5, 1]))(
        xtc_threshold=st.floats(0, 0.1), xtc_exempt=st.lists(tokens, max_size=2)
    ),
    "min_keep": some(min_keep=st.integers(0, 40))(),
    "mirostat": some(mirostat=st.integers(1, 2))(
        mirostat_tau=st.floats(0.5, 8), mirostat_eta=st.floats(0.01, 1)
    ),
    "adaptive": some(adaptive_target=st.floats(0, 1))(adaptive_decay=st.floats(0, 0.99)),
    "order": some(order=st.permutations(STAGES))(),
    "noise": some(sequence=st.integers(0, 2**32 - 1))(shared_noise=st.booleans()),
}
ALL_STAGES = HISTORY_STAGES | CUT_STAGES


@st.composite
def settings_with(draw, first, others=ALL_STAGES):
    names = {first} | draw(st.sets(st.sampled_from(list(others)), max_size=5))
    if {"mirostat", "adaptive"} <= names:
        names.remove("mirostat" if first == "adaptive" else "adaptive")
    return {key: value for name in sorted(names) for key, value in draw(ALL_STAGES[name]).items()}


@st.composite
def logit_rows(draw):
    """The history's tokens are among the likely ones."""
    rng, width = draw(strategies.generators()), ALPHABET + draw(strategies.widths())
    shape = draw(st.sampled_from(["normal", "peaked", "zipf", "tied", "equal", "rising"]))
    x = strategies.SHAPES[shape](rng, width) * draw(st.sampled_from([1, 3]))
    x[rng.random(width) < draw(st.sampled_from([0, 0, 0.5, 0.99]))] = -np.inf
    if shape != "equal" or x.max() == -np.inf:
        x[:ALPHABET] = max(x.max(), -2) - 2 * rng.random(ALPHABET)
    return x.astype(draw(st.sampled_from(strategies.DTYPES)))
