"""Each type has a scan of its own, which must see every place of a row."""

import numpy as np
import pytest
from support.isas import each_isa
from support.strategies import DTYPES

import logitkit as lk

WIDTH = 1100


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("centre", [-9, 0, 9])
@pytest.mark.parametrize("bias", [None, {70: -1.0}])
def test_every_place_is_seen(dtype, centre, bias):
    rows = (centre + np.random.default_rng(0).uniform(-1, 1, (WIDTH, WIDTH))).astype(dtype)
    rows[:, 5::7] = -np.inf
    for _ in each_isa():
        np.fill_diagonal(rows, centre + 3)
        assert lk.argmax(rows, logit_bias=bias).tolist() == list(range(WIDTH))
        for bad in np.nan, -np.nan, np.inf:
            np.fill_diagonal(rows, bad)
            assert (lk.argmax(rows, logit_bias=bias, errors="mark") == -1).all()
