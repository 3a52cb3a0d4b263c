"""The results that the contract allows: the reference's, and those within its tolerance."""

import numpy as np

from logitkit.reference import contract

TOLERANCE = 1e-9


def nudged(share, direction):
    return min(share * (1 + direction * TOLERANCE), 1.0)


def all_weigh_one(row, temperature):
    return temperature > 0 and (np.exp(contract.log_weights(row, temperature)) == 1).all()


def survivor_counts(row, temperature=1.0, top_k=None, top_p=None, min_p=None, **order):
    """The fewest and the most survivors."""
    cut_temperature = 1.0 if order.get("temperature_last") else temperature
    exact = all_weigh_one(contract.cut(row, top_k=top_k), cut_temperature)
    counts = []
    for wider in (0, 0) if exact else (-1, 1):
        p = top_p if top_p in (None, 1) else nudged(top_p, wider)
        floor = min_p and nudged(min_p, -wider)
        counts.append(len(contract.cut(row, temperature, top_k, p, floor, **order).ranked))
    return counts


def allowed_winners(row, fewest, most, temperature, noise):
    scores = contract.scores(contract.keep_first(row, most), temperature, **noise)
    to_beat = np.maximum(np.maximum.accumulate(scores), scores[:fewest].max())
    return set(row.ranked[:most][scores >= to_beat - TOLERANCE].tolist())


def allowed_quantiles(row, fewest, most, temperature, draw):
    slack = 0 if all_weigh_one(contract.keep_first(row, most), temperature) else 1
    first = contract.quantile(contract.keep_first(row, fewest), temperature, nudged(draw, -slack))
    last = contract.quantile(contract.keep_first(row, most), temperature, nudged(draw, slack))
    return set(row.ranked[first : last + 1].tolist())


def assert_close(found, wanted, absolute, relative):
    """Within the greater of the two errors; infinities and NaN match exactly."""
    found, wanted = np.asarray(found), np.asarray(wanted, np.float64)
    assert found.shape == wanted.shape
    if found.dtype == np.float32:  # past float32's range, its limit or infinity will do
        limit = float(np.finfo(np.float32).max)
        beyond = np.isfinite(wanted) & (np.abs(wanted) > limit * 0.999)
        assert (found[beyond] * np.sign(wanted[beyond]) >= limit * 0.99).all()
        found, wanted = found[~beyond], wanted[~beyond]
    finite = np.isfinite(wanted)
    np.testing.assert_array_equal(found[~finite], wanted[~finite])
    errors = np.abs(found[finite] - wanted[finite])
    bounds = np.maximum(absolute, relative * np.abs(wanted[finite]))
    assert (errors <= bounds).all(), f"off by {np.max(errors / bounds):.3g} times the bound"
