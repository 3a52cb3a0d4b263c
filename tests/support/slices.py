"""Checks of the partial reduction against the reference. `place` puts an array where it is read."""

import itertools

import numpy as np
from hypothesis import strategies as st
from support import strategies
from support.tolerance import allowed_winners, assert_close, survivor_counts

import logitkit as lk
from logitkit import reference
from logitkit.kernels.partial import Draw, Slice, combine
from logitkit.kernels.partial.summary import BEST, ID, MASS, TEMPERATURE, Y
from logitkit.reference import contract


def sliced(logits, edges, place=np.asarray, **adjustments):
    width = logits.shape[-1]
    return [
        Slice(place(logits[..., start:end]), start, width, **adjustments)
        for start, end in itertools.pairwise([0, *edges, width])
    ]


def drawn(slices, batch, errors="raise", **settings):
    return Draw(batch, **settings).decide(
        lambda query: [s.candidates(query) for s in slices], errors
    )


@st.composite
def cases(draw):
    """(a row, the edges of its slices, adjustments, the reference's row or None if it refuses)"""
    logits = draw(strategies.rows())
    edges = sorted(draw(st.sets(st.integers(0, len(logits) - 1), max_size=4)) - {0})
    adjustments = draw(strategies.adjustments(len(logits)))
    try:
        return logits, edges, adjustments, contract.read(logits, **adjustments)
    except lk.LogitsError:
        return logits, edges, adjustments, None


def check_values(case, data, place):
    logits, edges, adjustments, row = case
    k = data.draw(st.integers(1, min(len(logits), 70)))
    target = data.draw(st.integers(0, adjustments.get("vocab_size", len(logits)) - 1))
    tempered = {"temperature": data.draw(strategies.warm_temperatures)}
    slices = data.draw(st.permutations(sliced(logits, edges, place, **adjustments)))
    parts = [each.reduce(k=k, targets=target, **tempered) for each in slices]
    whole = combine([parts[0], combine(parts[1:])] if edges else parts)
    best = combine([each.reduce(k=1) for each in slices]).argmax("mark")
    if row is None:
        assert best == whole.argmax("mark") == -1
        assert np.isnan(whole.nll("mark"))
        return
    assert best == row.ranked[0]
    ids, values = whole.top_logprobs(wide=logits.dtype == np.float64)
    wanted = reference.top_logprobs(logits, k, **tempered, **adjustments)
    np.testing.assert_array_equal(ids, wanted[0])
    assert_close(values, wanted[1], 1e-5, 1e-6)
    wanted = reference.top_k(logits, k, **adjustments)
    np.testing.assert_array_equal(whole.listed(ID), wanted[0])
    assert_close(whole.listed(Y), wanted[1], 1e-30, 1e-7)
    top, temperature, mass = whole.table[[BEST, TEMPERATURE, MASS]]
    wanted = reference.logsumexp(logits, **tempered, **adjustments)
    assert_close(top / temperature + np.log(mass), wanted, 1e-5, 1e-6)
    wanted = reference.nll(logits, target, **tempered, **adjustments)
    assert_close(whole.nll(), wanted, 1e-5, 1e-6)


def check_draws(case, noise, data, place, steps):
    logits, edges, adjustments, row = case
    cuts = data.draw(strategies.cuts(len(logits)))
    slices = sliced(logits, edges, place, **adjustments)
    if row is None:
        assert drawn(slices, (), "mark", **cuts, **noise) == -1
        return
    counts = survivor_counts(row, **cuts)
    for step in range(noise["step"], noise["step"] + steps):
        stepped = {**noise, "step": step}
        allowed = allowed_winners(row, *counts, cuts["temperature"], stepped)
        assert int(drawn(slices, (), **cuts, **stepped)) in allowed, step


def check_settings_by_row(place):
    logits = np.random.default_rng(0).normal(size=(2, 3, 500)).astype(np.float32) * 3
    adjustments = {
        "softcap": [[None, 2.0, 5.0], [None, None, 1.0]],
        "vocab_size": [[500, 100, None], [131, 499, 3]],
        "logit_bias": [[{7: 9.0}, None, {400: 3.0}], [None, {0: -np.inf}, None]],
    }
    cuts = {
        "temperature": [[0, 1, 0.7], [2, 1, 1.5]],
        "top_k": [[None, 5, None], [None, 300, None]],
        "top_p": [[0.5, 0.8, 0.3], [None, 0.9, 0.6]],
        "min_p": [[None, None, 0.1], [0.3, None, None]],
        "temperature_last": [[False, True, True], [False, False, True]],
        "seed": [[1, 2, 3], [4, 5, 2**64 - 1]],
    }
    targets, tempered = np.array([[499, -100, 130], [0, 131, 2]]), [[1, 2, 3], [0.5, None, 1]]
    for chosen in adjustments, {"softcap": adjustments["softcap"]}:
        slices = sliced(logits, [130, 131], place, **chosen)
        for step in range(4):
            wanted = lk.sample(logits, **cuts, **chosen, step=step)
            np.testing.assert_array_equal(drawn(slices, (2, 3), **cuts, step=step), wanted)
        whole = combine([s.reduce(targets=place(targets), temperature=tempered) for s in slices])
        wanted = lk.nll(logits, targets, temperature=tempered, **chosen)
        assert_close(whole.nll(), wanted, 2e-5, 0)


def check_faults_differ_from_empty_slices(place):
    logits = np.zeros((5, 200), np.float32)
    logits[0, :100] = logits[3] = -np.inf
    logits[1, 5], logits[2, 150], logits[4, 7] = np.nan, np.inf, np.nan
    targets = np.array([100, 100, 100, 100, -100])
    for adjustments, best in (
        ({}, [100, -1, -1, -1, -1]),
        (
            {"mask": np.arange(200) >= 100},
            [100, 100, -1, -1, 100],
        ),
    ):
        slices = sliced(logits, [100], place, **adjustments)
        assert combine([each.reduce(k=1) for each in slices]).argmax("mark").tolist() == best
        found = combine([each.reduce(targets=targets) for each in slices]).nll("mark")
        assert_close(found, lk.nll(logits, targets, errors="mark", **adjustments), 1e-5, 0)


def check_top_p_at_its_edge(place):
    """Closer than float32 sums can tell, and with equal weights exactly on it."""
    logits = np.random.default_rng(1).normal(size=3000).astype(np.float32)
    ranked = np.argsort(-logits)
    weights = np.exp(logits[ranked].astype(float))
    winner = lk.sample(logits, seed=3, step=0)
    edge = weights[: ranked.tolist().index(winner)].sum() / weights.sum()
    equal = np.zeros(1024, np.float32)
    tied_winner = lk.sample(equal, seed=3, step=0)
    for row, inside, outside, token in (
        (logits, edge * (1 + 1e-8), edge * (1 - 1e-8), winner),
        (equal, np.nextafter(tied_winner / 1024, 1), tied_winner / 1024, tied_winner),
    ):
        slices = sliced(row, [333, 700], place)
        assert drawn(slices, (), top_p=inside, seed=3, step=0) == token
        other = lk.sample(row, top_p=outside, seed=3, step=0)
        assert drawn(slices, (), top_p=outside, seed=3, step=0) == other != token
