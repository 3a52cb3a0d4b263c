"""Two and four gloo processes against one that has the whole row."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st
from support import strategies
from support.ranks import (
    directly,
    from_torch,
    in_pairs,
    requests,
    started,
    with_bytes,
    with_gradient,
)
from support.tolerance import allowed_winners, assert_close, survivor_counts

import logitkit as lk
from logitkit.reference import contract

fewer = settings(strategies.seeded, max_examples=strategies.seeded.max_examples // 3)
WIDTH = 1000
LOGITS = np.random.default_rng(0).normal(size=(3, WIDTH)).astype(np.float32)
CALLS = [
    ("argmax", (), {}),
    ("sample", (), {"top_p": 0.5, "seed": 1, "step": 0}),
    ("sample", (), {"top_k": 200, "seed": 1, "step": 0}),
    ("nll", ([0, 500, 999],), {}),
    ("top_logprobs", (5,), {}),
]


@pytest.fixture(scope="module", params=[2, 4])
def ranks(request):
    with started(request.param) as group:
        yield group


@pytest.fixture(autouse=True)
def quiet_overflow():
    with np.errstate(all="ignore"):
        yield


def uneven(ranks):
    return [37, 70, 901][: ranks.size - 1]


def check(ranks, name, logits, edges, *arguments, **keywords):
    found = ranks.agreed(requests(name, logits, edges, *arguments, **keywords))
    wanted = getattr(lk, name)(logits, *arguments, **keywords)
    assert type(found) is type(wanted)
    pairs = zip(found, wanted, strict=True) if name == "top_logprobs" else [(found, wanted)]
    for ours, theirs in pairs:
        assert np.asarray(ours).dtype == np.asarray(theirs).dtype
        assert_close(ours, theirs, 2e-5, 0)


@fewer
@given(strategies.rows(), strategies.noises, st.data())
def test_draws_follow_the_contract(ranks, logits, noise, data):
    width = len(logits)
    edges = sorted(data.draw(st.integers(0, width)) for _ in range(ranks.size - 1))
    adjustments, cuts = data.draw(strategies.adjustments(width)), data.draw(strategies.cuts(width))
    calls = requests("sample", logits, edges, **adjustments, **cuts, **noise, errors="mark")
    token = ranks.agreed(data.draw(st.permutations(calls)))
    try:
        row = contract.read(logits, **adjustments)
    except lk.LogitsError:
        assert token == -1
    else:
        counts = survivor_counts(row, **cuts)
        assert token in allowed_winners(row, *counts, cuts["temperature"], noise)


@pytest.mark.parametrize(("name", "arguments", "keywords"), CALLS)
@pytest.mark.parametrize(
    "adjustments",
    [
        {},
        {"mask": np.arange(WIDTH) >= 70},
        {"mask": strategies.pack(np.arange(WIDTH) < 37)},
        {"softcap": 1.5, "logit_bias": {36: 2.0, 37: 2.5, 950: -np.inf}},
    ],
    ids=["plain", "first shards masked", "last shards masked", "softcap and bias"],
)
def test_uneven_empty_and_masked_shards(ranks, name, arguments, keywords, adjustments):
    for edges in uneven(ranks), [0] * (ranks.size - 1), [1, 1, WIDTH][-(ranks.size - 1) :]:
        check(ranks, name, LOGITS, edges, *arguments, **keywords, **adjustments)


def test_shapes_and_settings_by_row(ranks):
    edges = uneven(ranks)
    for logits in LOGITS[0], LOGITS[:0], LOGITS.reshape(3, 1, -1), LOGITS.astype(np.float64):
        check(ranks, "argmax", logits, edges, vocab_size=30)
        check(ranks, "sample", logits, edges, top_p=0.3, seed=5, step=2)
        check(ranks, "nll", logits, edges, np.full(logits.shape[:-1], 40), temperature=0.5)
        for n in 0, 50:
            check(ranks, "top_logprobs", logits, edges, n, vocab_size=40)
    check(ranks, "nll", LOGITS, edges, [3, -100, 998])
    by_row = {"temperature": [0, 1, 2], "top_k": [3, None, 9], "top_p": np.array([1, 0.2, 0.7])}
    check(ranks, "sample", LOGITS, edges, **by_row, seed=[2**64 - 1, 1, 2], step=range(3))


def test_ties_across_shards(ranks):
    logits = np.zeros((16, WIDTH), np.float32)
    logits[8:, [36, 37, 69, 70, 999]] = 3
    logits[:4, ::2] = -0.0
    edges = uneven(ranks)
    check(ranks, "argmax", logits, edges)
    check(ranks, "top_logprobs", logits, edges, 80)
    for cuts in {"top_k": 2}, {"top_k": 38}, {"top_p": 0.038}, {"top_p": 0.5}, {"min_p": 1.0}:
        check(ranks, "sample", logits, edges, **cuts, seed=9, step=1)
    saturated = np.arange(WIDTH, dtype=np.float32) + 100
    assert ranks.agreed(requests("argmax", saturated, edges, softcap=1.0)) == WIDTH - 1


@pytest.mark.parametrize(
    ("cuts", "numbers_a_row"),
    [
        ({}, 10),
        ({"top_k": 40, "top_p": 0.9}, 130),
        ({"top_p": 0.95}, 40),
        ({"top_p": 0.95, "top_k": 50_000}, 40),
        ({"top_p": 0.3, "min_p": 0.1}, 80),
        ({"top_p": 1e-3}, 160),
    ],
)
def test_flat_rows_exchange_few_numbers(ranks, cuts, numbers_a_row):
    logits = np.random.default_rng(1).normal(size=(64, 50_000)).astype(np.float32) / 2
    edges = [25_001, 30_000, 41_234][: ranks.size - 1]
    ranks.agreed(requests("argmax", logits, edges))
    calls = requests("sample", logits, edges, through=with_bytes, **cuts, seed=4, step=7)
    tokens, sent = ranks.agreed(calls)
    np.testing.assert_array_equal(tokens, lk.sample(logits, **cuts, seed=4, step=7))
    assert 0 < sent <= 64 * 8 * numbers_a_row


@pytest.mark.parametrize("noise", [{}, {"sequence": 0}, {"seed": [None] * 600, "step": 0}])
def test_unseeded_draws_agree_and_are_fresh(ranks, noise):
    logits = np.full((600, WIDTH), -np.inf, np.float32)
    logits[:, [5, 50, 500, 950]] = np.log([0.5, 0.1, 0.15, 0.25])
    calls = requests("sample", logits, uneven(ranks), top_p=0.7, **noise)
    first, second = ranks.agreed(calls), ranks.agreed(calls)
    assert (first != second).any()
    assert set(first) == {5, 950}
    assert abs(np.mean(first == 5) - 2 / 3) < 0.12  # six standard deviations


def test_torch_tensors(ranks):
    calls = requests("sample", LOGITS, uneven(ranks), through=from_torch, seed=1, step=0)
    wanted = lk.sample(torch.from_numpy(LOGITS).bfloat16(), seed=1, step=0)
    np.testing.assert_array_equal(ranks.agreed(calls), wanted)


def test_a_gradient_on_one_rank_raises_on_all(ranks):
    calls = requests("nll", LOGITS, uneven(ranks), [1, 2, 3])
    calls[0] = requests("nll", LOGITS, uneven(ranks), [1, 2, 3], through=with_gradient)[0]
    with pytest.raises(RuntimeError, match="has no gradient"):
        ranks.agreed(calls)


def test_subgroups(ranks):
    rows = LOGITS[: ranks.size // 2]
    calls = [call for row in rows for call in requests("argmax", row, [333], through=in_pairs)]
    assert ranks.each(calls) == np.repeat(rows.argmax(-1), 2).tolist()


def test_a_vocabulary_that_grows_on_other_ranks(ranks):
    for width in 950, WIDTH, 950:
        check(ranks, "nll", LOGITS[0, :width], uneven(ranks), width - 1, mask=np.ones(width, bool))
    with pytest.raises(ValueError, match=r"targets must be in \[0, 950\)"):
        ranks.agreed(requests("nll", LOGITS[0, :950], uneven(ranks), 950))


@pytest.mark.parametrize(("name", "arguments", "keywords"), CALLS)
@pytest.mark.parametrize(
    ("tokens", "value", "cause"),
    [(990, np.nan, "token 990 is NaN"), (2, np.inf, r"token 2 is \+inf"), (..., -np.inf, "no tok")],
)
def test_a_bad_row_raises_on_all(ranks, name, arguments, keywords, tokens, value, cause):
    logits = LOGITS.copy()
    logits[1, tokens] = value
    with pytest.raises(lk.LogitsError, match=f"row 1: .*{cause}"):
        ranks.agreed(requests(name, logits, uneven(ranks), *arguments, **keywords))
    check(ranks, name, logits, uneven(ranks), *arguments, **keywords, errors="mark")


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"temperature": -1}, ValueError, "rank 1: temperature must be"),
        ({"top_k": "many"}, TypeError, "rank 1: top_k must be an integer"),
        ({"step": None}, ValueError, "rank 1: seed needs step"),
        ({"mask": np.ones(7, bool)}, ValueError, r"rank 1: .*as long as the row \(1000\)"),
        ({"logit_bias": {WIDTH: 1.0}}, ValueError, "rank 1: logit_bias ids"),
        ({"errors": "ignore"}, ValueError, "rank 1: errors must be"),
        ({"top_q": 0.5}, TypeError, "rank 1: .*top_q"),
        ({"logits": None}, TypeError, "rank 1: logits must be an array"),
        ({"logits": lambda x: x.astype(complex)}, TypeError, "rank 1: logits must hold real"),
        ({"offset": -1}, ValueError, "rank 1: offset must be from"),
        ({"offset": 37.0}, TypeError, "rank 1: offset must be an integer"),
        ({"offset": 36}, ValueError, "rank 1's offset is 36 where 37 comes next"),
        ({"offset": 38}, ValueError, "rank 1's offset is 38 where 37 comes next"),
        ({"logits": lambda x: np.tile(x, (90, 1))}, ValueError, "batch's shape must be the same"),
        ({"seed": 2}, ValueError, "seed must be the same on all ranks, but 0 and 1 differ"),
        ({"top_k": 500}, ValueError, "top_k must be the same"),
        ({"errors": "mark"}, ValueError, "errors must be the same"),
    ],
)
def test_a_bad_argument_on_one_rank_raises_on_all(ranks, change, kind, message):
    keywords = {"top_p": 0.5, "seed": 1, "step": 0}
    calls = requests("sample", LOGITS, uneven(ranks), **keywords)
    _, (name, logits, offset), _ = calls[1]
    own = {"logits": logits, "offset": offset, **keywords, **change}
    if callable(own["logits"]):
        own["logits"] = own["logits"](logits)
    calls[1] = (directly, [name], own)
    with pytest.raises(kind, match=message):
        ranks.agreed(calls)
    check(ranks, "sample", LOGITS, uneven(ranks), **keywords)


def test_other_mistakes(ranks):
    edges = uneven(ranks)
    calls = requests("argmax", LOGITS, edges)
    calls[-1] = requests("top_logprobs", LOGITS, edges, 30)[-1]
    with pytest.raises(ValueError, match="the function must be the same"):
        ranks.agreed(calls)
    calls = requests("nll", LOGITS, edges, [1, 2, 3])
    calls[-1] = requests("nll", LOGITS, edges, [1, 2, 4])[-1]
    with pytest.raises(ValueError, match="targets must be the same"):
        ranks.agreed(calls)
    with pytest.raises(ValueError, match="n must be from 0 to 1000"):
        ranks.agreed(requests("top_logprobs", LOGITS, edges, WIDTH + 1))
    with pytest.raises(ValueError, match="tokens in all, got 0"):
        ranks.agreed(requests("argmax", LOGITS[:, :0], [0] * len(edges)))


def test_equal_arguments_of_other_types_agree(ranks):
    calls = requests("sample", LOGITS, uneven(ranks), temperature=2, seed=[1, 2, 3], step=0)
    calls[0][2].update(temperature=2.0, seed=np.array([1, 2, 3]), step=np.int32(0))
    wanted = lk.sample(LOGITS, temperature=2, seed=[1, 2, 3], step=0)
    np.testing.assert_array_equal(ranks.agreed(calls), wanted)
