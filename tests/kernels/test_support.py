"""nll over listed ids, the ids that a Sampler lists, and the KL divergence, on NumPy arrays."""

import json

import numpy as np
import pytest

import logitkit as lk
from logitkit import reference

LOGITS = 3 * np.random.default_rng(0).standard_normal((6, 300), np.float32)


@pytest.mark.parametrize(
    "cuts",
    [{"top_k": 7}, {"top_p": 0.8}, {"min_p": 0.05}, {"top_k": 20, "top_p": 0.9, "min_p": 0.01}],
)
@pytest.mark.parametrize("temperature", [0.6, 1.3])
def test_the_support_reproduces_the_final_logprobs(cuts, temperature):
    sampler = lk.Sampler(1, max_support=64, temperature=temperature, **cuts)
    support, wanted = np.full((len(LOGITS), 64), -1), []
    for row, ids in zip(LOGITS, support, strict=True):
        sampler.sample(row)
        ids[: len(sampler.support)] = sampler.support
        kept = np.isfinite(reference.filter_logits(row, temperature=temperature, **cuts))
        assert sorted(sampler.support) == np.flatnonzero(kept).tolist()
        assert sampler.logprobs.top_ids == []
        wanted.append(sampler.logprobs.logprob)
        sampler = lk.Sampler.from_state(json.loads(json.dumps(sampler.state()))).copy()
    found = lk.nll(LOGITS, sampler.tokens, support=support, temperature=temperature)
    np.testing.assert_allclose(-found, wanted, atol=1e-5)
    head = lk.Head(LOGITS.T)
    found = head.nll(np.eye(6), sampler.tokens, support=support, temperature=temperature)
    np.testing.assert_allclose(-found, wanted, atol=1e-5)


def test_a_support_is_never_cut_short():
    sampler = lk.Sampler(1, max_support=5, top_k=6, logprobs=2, final_logprobs=True)
    sampler.sample(LOGITS[0], mask=np.arange(300) < 5)
    assert (len(sampler.support), len(sampler.logprobs.top_ids)) == (5, 2)
    sampler.sample(LOGITS[0])
    with pytest.raises(ValueError, match=r"than max_support \(5\)"):
        _ = sampler.support
    with pytest.raises(ValueError, match="final_logprobs=True"):
        lk.Sampler(max_support=5, logprobs=2)
    with pytest.raises(TypeError, match="max_support"):
        lk.BatchSampler(1, vocab_size=9, max_length=9).add(0, max_support=5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"support": [[1], [300]]}, "row 1: support must hold ids from 0 to 299"),
        ({"support": [[1], [-2]]}, "row 1: support"),
        ({"support": [[1], [-1]]}, "row 1: no token is left"),
        ({"support": [[1], [2]], "vocab_size": 2}, "row 1: targets"),
        ({"support": [1, 2]}, "for each row"),
        ({"support": [[1.0], [2.0]]}, "must hold integers"),
        ({"support": [[1], [2]], "logit_bias": {1: 2.0}}, "takes no logit_bias"),
    ],
)
def test_a_bad_support(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        lk.nll(LOGITS[:2], [1, 2], **arguments)


def test_nll_with_entropy():
    found = lk.nll(LOGITS, range(6), return_entropy=True)
    np.testing.assert_allclose(found[0], reference.nll(LOGITS, list(range(6))), atol=1e-5)
    np.testing.assert_allclose(found[1], reference.entropy(LOGITS), atol=1e-4)
    assert lk.nll(LOGITS[0], 4, support=[4], return_entropy=True) == pytest.approx((0, 0))
    assert lk.nll(LOGITS[0], 4, support=[5]) == np.inf


@pytest.mark.parametrize("distance", [3, 0.01])
def test_kl_divergence(distance):
    other = LOGITS + np.float32(distance / 3) * LOGITS[::-1]
    log_p, log_q = (reference.log_softmax(x.astype(float)) for x in (LOGITS, other))
    wanted = (np.exp(log_p) * (log_p - log_q)).sum(-1)
    np.testing.assert_allclose(lk.kl_divergence(LOGITS, other), wanted, rtol=1e-5, atol=2e-7)
    merged = lk.Rows.merged([LOGITS[0], LOGITS[0]])
    assert lk.kl_divergence(merged, other[0].tolist()) == pytest.approx(wanted[0], 1e-5, 2e-7)
    with pytest.raises(ValueError, match="must have one shape"):
        lk.kl_divergence(LOGITS, other[:, 1:])
    other[2, 5] = np.nan
    assert np.isnan(lk.kl_divergence(LOGITS, other, errors="mark")).tolist() == [0, 0, 1, 0, 0, 0]
