"""`Sampler.filter_logits` shows the row that the next draw sees."""

import numpy as np
import pytest

import logitkit as lk

ROW = np.random.default_rng(0).normal(size=200).astype(np.float32) * 3
SETTINGS = {"temperature": 0.7, "top_k": 30, "typical_p": 0.9, "repetition_penalty": 2.0}


def ban_even(_tokens, scores):
    scores[::2] = -np.inf


@pytest.mark.parametrize("more", [{}, {"xtc_probability": 0.5}, {"processors": [ban_even]}])
def test_it_is_the_distribution_of_the_next_draw(more):
    sampler = lk.Sampler(1, **SETTINGS, **more, logprobs=200, final_logprobs=True)
    for step in range(10):
        logprobs = lk.log_softmax(sampler.filter_logits(ROW), temperature=0.7)
        assert len(sampler.tokens) == step
        sampler.sample(ROW)
        report = sampler.logprobs
        assert set(np.flatnonzero(np.isfinite(logprobs))) == set(report.top_ids)
        np.testing.assert_allclose(logprobs[report.top_ids], report.top_logprobs, atol=1e-4)


@pytest.mark.parametrize(
    ("processors", "expected"), [([], [2, 3, 1]), ([ban_even], [-np.inf, 3, -np.inf])]
)
def test_without_cuts(torch, processors, expected):
    sampler = lk.Sampler(temperature=0, repetition_penalty=2.0, processors=processors)
    sampler.reset([0])
    row = sampler.filter_logits(torch.tensor([4.0, 3, 1]), cuts=False)
    assert isinstance(row, torch.Tensor)
    assert row.tolist() == expected


def test_a_bad_row_raises():
    with pytest.raises(lk.LogitsError, match="NaN"):
        lk.Sampler().filter_logits([0.0, np.nan])
