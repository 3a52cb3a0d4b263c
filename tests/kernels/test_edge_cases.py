"""Inputs that have broken other samplers."""

import pickle

import ml_dtypes
import numpy as np
import pytest
from ml_dtypes import bfloat16
from scipy.special import softmax
from support.strategies import DTYPES, pack

import logitkit as lk
from logitkit import reference

pytestmark = pytest.mark.usefixtures("isa")
INF, NAN = np.inf, np.nan

KERNELS = {
    "sample": lambda api, x, **options: api.sample(x, seed=1, step=0, **options),
    "argmax": lambda api, x, **options: api.argmax(x, **options),
    "filter_logits": lambda api, x, **options: api.filter_logits(x, top_k=2, **options),
    "softcap": lambda api, x, **options: api.softcap(x, 30.0, **options),
    "logsumexp": lambda api, x, **options: api.logsumexp(x, **options),
    "log_softmax": lambda api, x, **options: api.log_softmax(x, **options),
    "entropy": lambda api, x, **options: api.entropy(x, **options),
    "nll": lambda api, x, **options: api.nll(x, [1] * len(x), **options),
    "top_k ids": lambda api, x, **options: api.top_k(x, 2, **options)[0],
    "top_logprobs": lambda api, x, **options: api.top_logprobs(x, 2, **options)[1],
    "merge": lambda api, x, **options: api.merge([np.ones_like(x), x], [2, -1], **options),
    "merge probs": lambda api, x, **options: api.merge([x, x], mode="probs", **options),
}


def f32(*values):
    return np.array(values, np.float32)


def drawn(row, **settings):
    return set(
        lk.sample(np.broadcast_to(row, (300, len(row))), seed=0, step=0, **settings).tolist()
    )


def surviving(row, **settings):
    kept = set(np.flatnonzero(lk.filter_logits(row, **settings) > -INF).tolist())
    assert drawn(row, **settings) == kept
    return kept


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ([NAN] * 3, "token 0 is NaN"),
        ([1, -NAN, 2], "token 1 is NaN"),
        ([0, INF, 1], r"token 1 is \+inf"),
        ([-INF] * 3, "no token is left"),
    ],
)
def test_bad_rows(kernel, dtype, bad, cause):
    logits = np.array([[0, 9, 0], bad, [3, 1, 2], bad], dtype)
    with pytest.raises(lk.LogitsError, match=f"row 1: .*{cause}") as raised:
        KERNELS[kernel](lk, logits)
    assert pickle.loads(pickle.dumps(raised.value)).row == 1
    marked = KERNELS[kernel](lk, logits, errors="mark")
    np.testing.assert_array_equal(marked[1], -1 if marked.dtype == np.int64 else NAN)
    np.testing.assert_allclose(marked, KERNELS[kernel](reference, logits, errors="mark"), atol=1e-5)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("bad", [NAN, -NAN, INF])
def test_a_bad_logit_is_seen_in_every_place(dtype, bad):
    logits = np.where(np.eye(2100, dtype=bool), bad, -1).astype(dtype)
    assert (lk.argmax(logits, errors="mark") == -1).all()
    assert np.isnan(lk.softcap(logits, 5.0, errors="mark")).all()
    assert (lk.argmax(logits, mask=~np.eye(2100, dtype=bool)) <= 1).all()


def test_a_forbidden_token_may_hold_anything():
    logits = f32(NAN, 1, INF, NAN)
    assert drawn(logits, mask=[False, True, False, False]) == {1}
    assert drawn(logits, logit_bias={0: -INF, 2: -INF}, vocab_size=3) == {1}
    assert drawn(logits, mask=pack(np.arange(4) == 1), logit_bias={0: 5.0}) == {1}
    with pytest.raises(lk.LogitsError, match=r"token 2 is \+inf"):
        lk.sample(logits, softcap=1.0, logit_bias={0: -INF, 2: -1.0, 3: -INF})


def test_only_a_banned_token_allowed():
    with pytest.raises(lk.LogitsError, match="no token is left"):
        lk.sample(f32(1, 2, -INF), mask=[False, False, True])


@pytest.mark.parametrize(
    ("dtype", "temperature"), [(np.float16, 1e-4), (np.float32, 1e-38), (np.float32, 1e-46)]
)
def test_tiny_temperatures(dtype, temperature):
    assert drawn(np.array([12, 11, -3], dtype), temperature=temperature) == {0}


def test_cuts_at_their_edges():
    assert surviving(f32(0, 3, 1), top_p=1e-8) == surviving(f32(0, 3, 1), top_p=0) == {1}
    assert surviving(f32(0, 0, 0, 0), top_p=0.5) == {0, 1}
    assert surviving(f32(0, 0, 0, 0), top_p=1) == {0, 1, 2, 3}
    assert surviving(np.array([20.0, 20.05, 3], bfloat16), top_k=1) == {0}
    assert surviving(f32(2, 0), temperature=2, min_p=0.2) == {0, 1}
    assert surviving(f32(2, 0), temperature=2, min_p=0.2, temperature_last=True) == {0}
    assert surviving(f32(-0.0, 0.0), top_k=1) == {0}


def test_a_float32_setting_is_widened_exactly():
    assert len(surviving(np.zeros(10), top_p=0.3)) == 3
    assert len(surviving(np.zeros(10), top_p=np.float32(0.3))) == 4


@pytest.mark.parametrize("dtype", DTYPES)
def test_softcap_revives_no_ban(dtype):
    lowest = float(ml_dtypes.finfo(dtype).min)
    for ban in -INF, lowest:
        logits = np.array([0, 0, ban], dtype)
        assert lk.nll(logits, 0, softcap=1.0) == pytest.approx(np.log(2))
        assert lk.softcap(logits, 1.0).tolist() == [0, 0, -INF]
        assert drawn(logits, softcap=1.0, logit_bias={2: 1.0}) == {0, 1}


def test_one_finite_logit():
    logits = np.full(150_000, -INF, np.float16)
    logits[123_456] = -7
    assert drawn(logits) == drawn(logits, top_p=0.9) == drawn(logits, top_k=40) == {123_456}


def test_a_row_keeps_its_token_in_any_batch():
    logits = np.random.default_rng(0).normal(size=(8, 5000)).astype(np.float32)
    for seed in range(20):
        alone = lk.sample(logits[3], top_p=0.9, seed=seed, step=5)
        seeds = [2**64 - 1, None, 9, seed, 9, 9, 9, 9]
        assert lk.sample(logits, top_p=0.9, seed=seeds, step=5)[3] == alone
        mixed = lk.sample(
            logits,
            temperature=[0, 2, 0, 1, 1, 1, 0.5, 0],
            top_k=[5, 5, 5, None, 0, 1, 5, 5],
            top_p=0.9,
            seed=seeds,
            step=[0, 1, 2, 5, 4, 5, 6, 7],
        )
        assert mixed[3] == alone
        assert mixed[0] == logits[0].argmax()


def test_ties_at_extreme_scales():
    for row, temperature in (f32(20, 20), 1e-7), (f32(3e38, 3e38), 0.5):
        rows = np.broadcast_to(row, (50, 2))
        tokens = lk.sample(rows, temperature=temperature, seed=1, step=0)
        assert set(tokens) == {0, 1}
        assert (tokens == reference.sample(rows, temperature=temperature, seed=1, step=0)).all()
    assert lk.sample(f32(600, 700), softcap=30.0, temperature=0) == 1


def test_rows_under_one_seed_differ_repeatably():
    tokens = lk.sample(np.zeros((1000, 2), np.float32), seed=7, step=0)
    assert 440 < tokens.sum() < 560
    assert (tokens == lk.sample(np.zeros((1000, 2), np.float32), seed=7, step=0)).all()


def test_padding_has_no_share():
    logits = f32(-5, -5, -5, 0)
    assert drawn(logits, vocab_size=3) == {0, 1, 2}
    assert lk.logsumexp(logits, vocab_size=3) == pytest.approx(np.log(3) - 5)
    assert lk.log_softmax(logits, vocab_size=3)[3] == -INF


def test_offsets_past_2_to_the_31():
    logits = np.zeros((8200, 262_144), np.float16)  # only the pages that are touched exist
    logits[-1, 777] = 9
    assert lk.argmax(logits[::8199]).tolist() == [0, 777]
    targets = np.append(np.full(8199, -100), 777)
    assert lk.nll(logits, targets)[-1] == pytest.approx(np.log(262_143 + np.exp(9)) - 9, abs=1e-5)


def test_merge_rules():
    a, b, unread = f32(1, -INF, 3), f32(3, 2, -INF), f32(NAN, NAN, NAN)
    assert lk.merge([a, b]).tolist() == [2, -INF, -INF]
    assert lk.merge([a, b], [3, 1]).tolist() == [1.5, -INF, -INF]
    assert lk.merge([a, b], [3, -1]).tolist() == [0, -INF, -INF]
    for mode in "logits", "probs":
        assert lk.merge([a, unread], [5, 0], mode).tolist() == lk.merge([a], mode=mode).tolist()
    mean = (softmax(a) + softmax(b)) / 2
    np.testing.assert_allclose(lk.merge([a, b], mode="probs"), np.log(mean), atol=1e-6)


def test_flush_to_zero_changes_nothing(torch):
    logits = np.arange(200, dtype=np.float32) * np.float32(1e-45)
    halves = np.arange(200, dtype=np.uint16).view(np.float16)
    wanted = reference.sample(logits, temperature=3e-44, seed=1, step=0)
    assert torch.set_flush_denormal(True)
    try:
        assert lk.argmax(logits) == lk.argmax(halves) == 199
        assert lk.sample(logits, temperature=3e-44, seed=1, step=0) == wanted
        assert (logits * 2).max() == 0  # and the caller's mode is back
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.parametrize("width", [3, 300])
def test_a_token_masked_with_the_lowest_float_keeps_a_finite_log_probability(width):
    row = np.zeros(width, np.float32)
    row[2] = np.finfo(np.float32).min
    assert lk.log_softmax(row)[2] == row[2]
