"""Every stage gives the CPU's tokens on the device, alone and with the others."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from support import stages, strategies
from support.device import put
from support.strategies import seeded

import logitkit as lk
from logitkit import reference
from logitkit.kernels import to_host
from logitkit.kernels._arrays import set_launch_shape

pytestmark = pytest.mark.usefixtures("device")
fewer = settings(seeded, max_examples=max(seeded.max_examples // 15, 3))
SHAPES = itertools.cycle([(1, False), (1, False), (2, False), (1, False), (2, True), (8, False)])


def twins(chain, prompt):
    pair = lk.Sampler(5, **chain), lk.Sampler(5, **chain)
    for sampler in pair:
        sampler.reset(prompt)
    return pair


def assert_same_controls(ours, theirs):
    found, wanted = (each.state().get("controls") or [] for each in (ours, theirs))
    np.testing.assert_allclose(found, wanted, rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize("stage", stages.ALL_STAGES)
@fewer
@given(st.data(), stages.logit_rows(), stages.histories, st.sampled_from([None, None, 6.0]))
def test_a_stage_draws_and_filters_as_on_the_cpu(stage, data, row, prompt, softcap):
    ours, theirs = twins(data.draw(stages.settings_with(stage)) | {"softcap": softcap}, prompt)
    set_launch_shape(*next(SHAPES))
    for _ in range(3):
        assert int(ours.sample(put(row))) == theirs.sample(row, errors="mark")
    assert_same_controls(ours, theirs)
    try:
        wanted = theirs.filter_logits(row)
    except lk.LogitsError:
        wanted = np.full(len(row), np.nan)
    np.testing.assert_allclose(to_host(ours.filter_logits(put(row))), wanted, 1e-6, 1e-30)


@pytest.mark.parametrize(("gap", "exponent"), [(100, 0.01), (1000, 0.001)])
def test_a_root_of_a_tiny_entropy_sets_the_temperature(gap, exponent):
    row = np.array([0, *[-np.inf] * 63, *[-gap] * 3000], np.float32)
    chain = {"dynatemp_range": gap / 2, "dynatemp_exponent": exponent}
    (ours, theirs), spec = twins(chain, []), reference.Sampler(5, **chain)
    wanted = [spec.sample(row) for _ in range(6)]
    assert [int(ours.sample(put(row))) for _ in wanted] == wanted
    assert [theirs.sample(row) for _ in wanted] == wanted
    assert any(wanted) == (gap == 100)


@pytest.mark.parametrize("stage", stages.CUT_STAGES)
@fewer
@given(st.data(), strategies.generators(), stages.histories, st.booleans())
def test_a_stage_reports_and_verifies_as_on_the_cpu(stage, data, rng, prompt, by_ratio):
    chain = data.draw(stages.settings_with(stage))
    logits = rng.normal(size=(4, 200)).astype(np.float32)
    logits[:, : stages.ALPHABET] += 3
    ours, theirs = twins(chain | {"logprobs": 2, "final_logprobs": by_ratio}, prompt)
    for draw in None, 0.4:
        assert int(ours.sample(put(logits[0]), draw=draw)) == theirs.sample(logits[0], draw=draw)
        found, wanted = ours.logprobs, theirs.logprobs
        assert (found.rank, found.top_ids) == (wanted.rank, wanted.top_ids)
        np.testing.assert_allclose(
            [found.logprob, *found.top_logprobs], [wanted.logprob, *wanted.top_logprobs], atol=2e-5
        )

    ours, theirs = twins(chain, prompt)
    drafter = theirs.copy()
    draft = [drafter.sample(row) for row in logits[:3]]
    draft[2] = int(rng.integers(stages.ALPHABET))
    rule = "ratio" if by_ratio else "coupled"
    wanted = lk.verify(theirs, logits, draft, rule=rule)
    assert lk.verify(ours, put(logits), draft, rule=rule).tolist()[: len(wanted)] == wanted
    assert ours.tokens == wanted
    assert_same_controls(ours, theirs)


@pytest.mark.parametrize("distinct", [300, 6000])
def test_long_histories_and_many_sparse_tokens(distinct):
    rng = np.random.default_rng(distinct)
    prompt = rng.integers(distinct, size=9000).tolist()
    prompt += prompt[100:110]
    chain = {"repetition_penalty": 1.3, "frequency_penalty": 0.05, "dry_multiplier": 0.8}
    ours, theirs = twins(chain | {"top_p": 0.9, "no_repeat_ngram_size": 12}, prompt)
    for row in rng.gumbel(size=(4, 7000)).astype(np.float32):
        np.testing.assert_array_equal(
            to_host(ours.filter_logits(put(row))), theirs.filter_logits(row)
        )
        assert int(ours.sample(put(row))) == theirs.sample(row)


def test_a_row_that_was_adjusted_before_is_not_adjusted_again():
    chain = {"repetition_penalty": 3.0, "logit_bias": {1: 2.0}, "softcap": 4.0, "top_k": 3}
    ours, theirs = twins(chain, [0, 2])
    for row in np.random.default_rng(0).normal(size=(12, 6)).astype(np.float32) * 3:
        adjusted = ours.filter_logits(put(row), cuts=False)
        assert int(ours.sample_adjusted(adjusted)) == theirs.sample(row)
