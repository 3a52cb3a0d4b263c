"""Draws that test only their winner give the tokens of those that list all survivors."""

import numpy as np
import pytest
from support import strategies
from support.isas import each_isa

import logitkit as lk
from logitkit import reference

WIDTH = 3001
STAGES = [
    *({"typical_p": share} for share in (0.05, 0.5, 0.95)),
    {"typical_p": 0.3, "temperature": 1.7, "preset": "llama.cpp"},
    {"typical_p": 0.3, "temperature": 0.6, "preset": "transformers"},
    {"dynatemp_range": 0.9},
    {"dynatemp_range": 2.0, "dynatemp_exponent": 4.0},
    *({"adaptive_target": aim} for aim in (0.0, 0.0004, 0.05, 0.9)),
]
EXTRAS = [
    {},
    {"softcap": 6.0},
    {"repetition_penalty": 1.4, "logit_bias": {5: 3.0, 6: -np.inf}},
    {"mask": np.arange(WIDTH) % 97 == 0},
]


@pytest.mark.parametrize("settings", STAGES, ids=str)
@pytest.mark.parametrize("shape", ["normal", "zipf", "tied", "equal"])
def test_the_winner_is_that_of_the_listed_survivors(shape, settings):
    logits = (2 * strategies.SHAPES[shape](np.random.default_rng(0), WIDTH)).astype(np.float32)
    for extras in EXTRAS:
        quick = lk.Sampler(3, **settings, **extras)
        listing = lk.Sampler(3, logprobs=0, final_logprobs=True, **settings, **extras)
        for _ in range(60):
            assert quick.sample(logits) == listing.sample(logits)
        assert quick.state()["controls"] == listing.state()["controls"]


@pytest.mark.parametrize("tau", [6, 10.5, 13, 16, 40])
@pytest.mark.parametrize("extras", EXTRAS[:3], ids=["plain", "capped", "sparse"])
def test_mirostat_under_a_low_cutoff(tau, extras):
    """From none of the row under the floor to most of it."""
    logits = (4 * np.random.default_rng(1).standard_normal(WIDTH)).astype(np.float32)
    settings, states = {"mirostat": 2, "mirostat_tau": tau, **extras}, []
    spec = reference.Sampler(1, **settings)
    wanted = [spec.sample(logits) for _ in range(4)]
    for _ in each_isa():
        sampler = lk.Sampler(1, **settings)
        assert [sampler.sample(logits) for _ in wanted] == wanted
        states.append(sampler.state())
    assert states[0]["controls"][-1] == pytest.approx(spec.feedback, abs=1e-12)
    assert all(state == states[0] for state in states)
