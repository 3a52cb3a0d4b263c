"""Slices that are reduced apart give the whole row's results."""

import numpy as np
import pytest
from hypothesis import given, strategies as st
from support import slices, strategies
from support.strategies import seeded

import logitkit as lk
from logitkit.kernels.partial import Slice, combine
from logitkit.kernels.partial.summary import ID


@seeded
@given(slices.cases(), st.data())
def test_values(case, data):
    slices.check_values(case, data, np.asarray)


@seeded
@given(slices.cases(), strategies.noises, st.data())
def test_draws(case, noise, data):
    slices.check_draws(case, noise, data, np.asarray, steps=4)


def test_settings_by_row(isa):
    slices.check_settings_by_row(np.asarray)


def test_faults_differ_from_empty_slices(isa):
    slices.check_faults_differ_from_empty_slices(np.asarray)


def test_top_p_at_its_edge(isa):
    slices.check_top_p_at_its_edge(np.asarray)


@pytest.mark.parametrize(
    "spoiled", [{170: np.nan}, {170: np.inf}, {3: np.inf, 170: np.nan}, {...: -np.inf}]
)
def test_errors_are_those_of_the_whole_row(spoiled):
    logits = np.zeros((3, 200), np.float32)
    for token, value in spoiled.items():
        logits[1, token] = value
    with pytest.raises(lk.LogitsError) as wanted:
        lk.argmax(logits)
    with pytest.raises(lk.LogitsError) as found:
        combine([each.reduce(k=1) for each in slices.sliced(logits, [99])]).argmax()
    assert str(found.value) == str(wanted.value)


def test_a_saturated_softcap_ranks_by_the_logit():
    logits = np.array([100, 300, 200, 300], np.float32)
    parts = [each.reduce(k=4) for each in slices.sliced(logits, [1, 2, 3], softcap=1.0)]
    assert combine(parts).listed(ID).tolist() == [1, 3, 2, 0]


def test_bad_arguments():
    logits = np.zeros((2, 10), np.float32)
    with pytest.raises(ValueError, match=r"offset must be in \[0, 20\], got 21"):
        Slice(logits, 21, 30)
    with pytest.raises(ValueError, match=r"row 1: targets must be in \[0, 30\)"):
        Slice(logits, 5, 30).reduce(targets=[29, 30])
    with pytest.raises(ValueError, match="temperature must be finite and > 0"):
        Slice(logits, 5, 30).reduce(weigh=True, temperature=0)


@pytest.mark.parametrize("dtype", strategies.DTYPES)
@pytest.mark.parametrize("adjustments", [{}, {"softcap": 2.0}, {"logit_bias": {3: 2.0, 200: 1.0}}])
def test_slices_whose_own_winners_are_cut(dtype, adjustments):
    """Many rows, since a slice's runner-up seldom wins."""
    rng = np.random.default_rng(2)
    logits = rng.normal(size=(1500, 600)).astype(dtype)
    each = slices.sliced(logits, [102, 300], **adjustments)
    for cuts in {"min_p": 0.5}, {"top_p": 0.2}, {"top_p": 0.5, "min_p": 0.2, "temperature": 2.0}:
        for last in False, True:
            settings = {**cuts, "temperature_last": last, "seed": 1, "step": 0}
            wanted = lk.sample(logits, **settings, **adjustments)
            np.testing.assert_array_equal(slices.drawn(each, (1500,), **settings), wanted)
