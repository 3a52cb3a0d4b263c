"""The partial reduction, with the slices on the device."""

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from support import slices, strategies
from support.device import HAS_GPU, put

import logitkit as lk
from logitkit.kernels.partial import combine
from logitkit.kernels.partial.summary import ID

fewer = settings(strategies.seeded, max_examples=strategies.seeded.max_examples // 3)
PLACES = {"torch": put}
if HAS_GPU:
    import cupy

    PLACES["cupy"] = cupy.asarray
each_library = pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)


@pytest.fixture(autouse=True)
def quietly_on_device(device):
    with np.errstate(all="ignore"):
        yield


@fewer
@given(slices.cases(), st.data())
def test_values(case, data):
    slices.check_values(case, data, put)


@fewer
@given(slices.cases(), strategies.noises, st.data())
def test_draws(case, noise, data):
    slices.check_draws(case, noise, data, put, steps=2)


@each_library
def test_settings_by_row(place):
    slices.check_settings_by_row(place)


@each_library
def test_faults_differ_from_empty_slices(place):
    slices.check_faults_differ_from_empty_slices(place)


@each_library
def test_top_p_at_its_edge(place):
    slices.check_top_p_at_its_edge(place)


def test_a_target_outside_the_vocabulary_gives_nan():
    each = slices.sliced(np.zeros((3, 100), np.float32), [37], put, vocab_size=90)
    losses = combine([one.reduce(targets=put([-1, 90, 89])) for one in each]).nll("mark")
    np.testing.assert_allclose(losses.tolist(), [np.nan, np.nan, np.log(90)], atol=1e-5)


def test_ties_under_a_saturated_softcap_rank_by_the_logits_of_other_slices():
    logits = np.random.default_rng(0).normal(100, 5, size=(40, 300)).astype(np.float32)
    each = slices.sliced(logits, [70, 200], put, softcap=1.0)
    cuts = {"top_p": 0.3, "seed": 1, "step": 0}
    wanted = lk.sample(logits, softcap=1.0, **cuts)
    np.testing.assert_array_equal(slices.drawn(each, (40,), **cuts), wanted)


def test_lists_longer_than_shared_memory_and_than_a_slice():
    logits = np.random.default_rng(0).normal(size=(2, 4000)).astype(np.float32)
    whole = combine([each.reduce(k=1500) for each in slices.sliced(logits, [300], put)])
    np.testing.assert_array_equal(whole.listed(ID), lk.top_k(logits, 1500)[0])
