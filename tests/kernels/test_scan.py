"""Each type has a scan of its own, which must see every place of a row."""

import ml_dtypes
import numpy as np
import pytest
from support.isas import each_isa
from support.strategies import DTYPES
from support.tolerance import assert_close

import logitkit as lk
from logitkit import reference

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


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_sums_from_the_scan_at_their_worst(dtype):
    """Tied tokens add their errors up, and each rise of the top starts a group of blocks again."""
    width = 70_001
    tied = np.repeat(-np.linspace(8, 8.7, 24)[:, None], width, 1)
    tied[:, -1] = 0
    late = np.where(np.arange(width) < 9000, -np.inf, 1000.0)
    rows = np.vstack([tied, np.linspace(-300, 40, width), np.linspace(0, 1, width), late])
    rows = rows.astype(dtype)
    sums, entropies = reference.logsumexp(rows), reference.entropy(rows)
    for _ in each_isa():
        assert_close(lk.logsumexp(rows), sums, 1e-5, 0)
        assert_close(lk.entropy(rows), entropies, 1e-4, 0)
        assert lk.nll(np.where(np.arange(width) == 5000, 7.3, -90).astype(dtype), 5000) == 0


@pytest.mark.parametrize("place", [0, 700, 4095, 4100])
@pytest.mark.parametrize(("bad", "cause"), [(np.nan, "NaN"), (-np.nan, "NaN"), (np.inf, "inf")])
def test_a_scan_that_sums_refuses_bad_tokens(place, bad, cause):
    row = np.zeros(4101, np.float32)
    row[place] = bad
    for _ in each_isa():
        for kernel in lk.logsumexp, lk.entropy:
            with pytest.raises(lk.LogitsError, match=cause):
                kernel(row)
