"""The partial reduction, with the slices on the device."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import slices, strategies
from support.device import put

from logitkit.kernels import on_device
from logitkit.kernels.partial import combine

fewer = settings(strategies.seeded, max_examples=strategies.seeded.max_examples // 3)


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


def test_settings_by_row():
    slices.check_settings_by_row(put)


def test_faults_differ_from_empty_slices():
    slices.check_faults_differ_from_empty_slices(put)


def test_top_p_at_its_edge():
    slices.check_top_p_at_its_edge(put)


def test_a_target_outside_the_vocabulary_gives_nan():
    each = slices.sliced(np.zeros((3, 100), np.float32), [37], put, vocab_size=90)
    losses = combine([one.reduce(targets=put([-1, 90, 89])) for one in each]).nll()
    assert on_device(losses)
    np.testing.assert_allclose(losses.tolist(), [np.nan, np.nan, np.log(90)], atol=1e-5)
