"""`allowed` gives the token of masking first, and asks little."""

import numpy as np
import pytest
from hypothesis import given, strategies as st
from support import strategies
from support.stages import ALL_STAGES, logit_rows, settings_with
from support.strategies import seeded

import logitkit as lk

ROW = strategies.SHAPES["zipf"](np.random.default_rng(0), 30_000).astype(np.float32) * 2


class Oracle:
    def __init__(self, legal):
        self.legal, self.asked = legal, 0

    def __call__(self, ids):
        self.asked += len(self.legal if ids is None else ids)
        return self.legal if ids is None else self.legal[ids]


COMMON = {name: ALL_STAGES[name] for name in ["temperature", "top_k", "top_p", "min_p", "order"]}


@seeded
@given(logit_rows(), st.sampled_from([0.003, 0.05, 0.5, 0.95]), st.data())
def test_the_token_is_that_of_masking_first(logits, share, data):
    others = data.draw(st.sampled_from([COMMON, ALL_STAGES]))
    settings = data.draw(settings_with(data.draw(st.sampled_from(list(others))), others))
    if data.draw(st.booleans()):
        settings |= {"logprobs": 3, "final_logprobs": data.draw(st.booleans())}
    rng, draw = data.draw(strategies.generators()), data.draw(strategies.rarely(st.floats(0, 0.99)))
    lazy, eager = lk.Sampler(3, **settings), lk.Sampler(3, **settings)
    for _ in range(6):
        legal = rng.random(len(logits)) < share
        token = lazy.sample(logits, allowed=Oracle(legal), draw=draw, errors="mark")
        assert token == eager.sample(logits, mask=legal, draw=draw, errors="mark")
        if lazy.logprobs:
            assert lazy.logprobs.top_ids == eager.logprobs.top_ids
            assert lazy.logprobs.logprob == pytest.approx(eager.logprobs.logprob, abs=2e-5)
    assert lazy.tokens == eager.tokens


@pytest.mark.parametrize(
    ("settings", "most"),
    [
        ({"temperature": 0}, 4),
        ({"temperature": 0.8}, 4),
        ({"top_k": 40, "top_p": 0.95, "min_p": 0.05, "xtc_probability": 0.5}, 256),
        ({"top_p": 0.9}, 256),
    ],
)
def test_the_full_mask_is_not_made(settings, most):
    oracle = Oracle(np.arange(len(ROW)) % 4 > 0)
    lk.Sampler(1, **settings).sample(ROW, allowed=oracle)
    assert oracle.asked <= most


def test_a_forbidden_token_may_be_nan():
    assert lk.Sampler(top_k=1).sample([np.nan, 0, 1], allowed=Oracle(np.arange(3) == 1)) == 1


@pytest.mark.parametrize("allowed", [lambda ids: 1 / 0, lambda ids: [1], lambda ids: None])
@pytest.mark.parametrize("settings", [{}, {"top_k": 2}, {"typical_p": 0.5}])
def test_a_failing_constraint_records_nothing(allowed, settings):
    sampler = lk.Sampler(**settings)
    with pytest.raises((ZeroDivisionError, TypeError)):
        sampler.sample(ROW, allowed=allowed)
    assert sampler.tokens == []
