"""Draws follow the distribution, and the same tests reject a planted bias."""

import numpy as np
import pytest
from scipy import stats

import logitkit as lk
from logitkit import reference

DRAWS = 100_000
LOGITS = (np.random.default_rng(0).normal(size=300) * 1.5).astype(np.float32)
ROWS = np.broadcast_to(LOGITS, (DRAWS, len(LOGITS)))
SOURCES = {
    "sequences": {"seed": 1, "step": 0},
    "steps": {"seed": 1, "step": np.arange(DRAWS), "sequence": 0},
    "seeds": {"seed": np.arange(DRAWS), "step": 0},
    "uniforms": {"draw": np.random.default_rng(1).random(DRAWS)},
}
SETTINGS = [
    {"temperature": 1.0},
    {"temperature": 1.3, "top_p": 0.8},
    {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05, "temperature_last": True},
    {"temperature": 0.7, "softcap": 3.0, "logit_bias": {7: 3.0, 250: -np.inf}},
]


def probabilities(**settings):
    survivors = reference.filter_logits(LOGITS, **settings)
    return np.exp(reference.log_softmax(survivors, temperature=settings["temperature"]))


def p_value(tokens, probabilities):
    counts, expected = (
        np.bincount(tokens, minlength=len(probabilities)),
        probabilities * len(tokens),
    )
    assert not counts[expected == 0].any()
    common = expected >= 10
    counts = np.append(counts[common], counts[~common].sum())
    expected = np.append(expected[common], expected[~common].sum())
    return stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("source", SOURCES)
def test_frequencies(source, settings):
    tokens = lk.sample(ROWS, **SOURCES[source], **settings)
    assert p_value(tokens, probabilities(**settings)) > 1e-3


@pytest.mark.parametrize("settings", SETTINGS)
def test_a_temperature_off_by_5_percent_is_rejected(settings):
    planted = {**settings, "temperature": settings["temperature"] * 0.95}
    tokens = lk.sample(ROWS, **SOURCES["sequences"], **planted)
    assert p_value(tokens, probabilities(**settings)) < 1e-6


def test_consecutive_steps_are_independent():
    rows, uniform = np.broadcast_to(np.zeros(4, np.float32), (DRAWS, 4)), np.full(16, 1 / 16)
    first, second = (lk.sample(rows, seed=2, step=step) for step in (0, 1))
    assert p_value(4 * first + second, uniform) > 1e-3
    reused_noise = np.where(np.arange(DRAWS) % 50 == 0, first, second)
    assert p_value(4 * first + reused_noise, uniform) < 1e-6


def test_the_far_tail_gets_its_share():
    """Each of these tokens has a chance of 1 in 10 million."""
    logits = np.full(50_001, np.log(1e-7), np.float32)
    logits[0] = np.log(0.995)
    in_tail = np.count_nonzero(lk.sample(np.broadcast_to(logits, (DRAWS, 50_001)), seed=3, step=0))
    assert stats.binomtest(in_tail, DRAWS, 0.005).pvalue > 1e-3
    assert stats.binomtest(in_tail, DRAWS, 0.005 * 0.7).pvalue < 1e-6
