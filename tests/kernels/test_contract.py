"""Every instruction set against the reference, token for token."""

import numpy as np
import pytest
from hypothesis import given, strategies as st
from support import strategies
from support.isas import each_isa
from support.strategies import seeded
from support.tolerance import allowed_quantiles, allowed_winners, assert_close, survivor_counts

import logitkit as lk
from logitkit import reference
from logitkit.kernels import report_tokens
from logitkit.reference import contract


@st.composite
def fused_rows(draw):
    """(what the kernels read, the same for the reference)"""
    width = draw(strategies.widths())
    members = draw(st.lists(strategies.rows(width), min_size=2, max_size=3))
    weights = [draw(st.sampled_from([1, 0.3, 2, -0.5])) for _ in members]
    return lk.Rows.merged(members, weights), members, weights


@st.composite
def cases(draw):
    """(logits, adjustments, the reference's row or None if it refuses)"""
    fused = draw(st.integers(0, 5)) == 5
    logits, members, weights = draw(fused_rows()) if fused else (draw(strategies.rows()), [], [])
    adjustments = draw(strategies.adjustments(logits.shape[-1]))
    try:
        plain = logits
        if fused:
            wide = [contract.widen(member, "softcap" in adjustments) for member in members]
            plain = reference.merge(wide, weights)
        return logits, adjustments, contract.read(plain, **adjustments)
    except lk.LogitsError:
        return logits, adjustments, None


def check_draws(logits, adjustments, row, cuts, noise, steps):
    counts = survivor_counts(row, **cuts)
    for step in range(noise["step"], noise["step"] + steps):
        stepped = {**noise, "step": step}
        allowed = allowed_winners(row, *counts, cuts.get("temperature", 1.0), stepped)
        for isa in each_isa():
            assert lk.sample(logits, **adjustments, **cuts, **stepped) in allowed, (isa, step)


def check_survivors(logits, adjustments, row, cuts):
    fewest, most = survivor_counts(row, **cuts)
    for isa in each_isa():
        filtered = lk.filter_logits(logits, **adjustments, **cuts)
        kept = np.flatnonzero(filtered > -np.inf)
        assert fewest <= len(kept) <= most, isa
        np.testing.assert_array_equal(kept, np.sort(row.ranked[: len(kept)]), isa)
        assert_close(filtered[kept], row.y[kept], 1e-30, 5e-7 if "softcap" in adjustments else 6e-8)


@seeded
@given(cases(), strategies.noises, st.data())
def test_seeded_draws(case, noise, data):
    logits, adjustments, row = case
    cuts = data.draw(strategies.cuts(logits.shape[-1]))
    if row is not None:
        check_draws(logits, adjustments, row, cuts, noise, steps=4)
    else:
        for _ in each_isa():
            assert lk.sample(logits, **adjustments, **cuts, errors="mark") == -1


@seeded
@given(cases().filter(lambda case: case[2]), strategies.uniforms, st.data())
def test_draws_by_a_uniform(case, draw, data):
    logits, adjustments, row = case
    cuts = data.draw(strategies.cuts(logits.shape[-1]))
    allowed = allowed_quantiles(row, *survivor_counts(row, **cuts), cuts["temperature"], draw)
    for isa in each_isa():
        assert lk.sample(logits, **adjustments, **cuts, draw=draw) in allowed, isa


@seeded
@given(cases().filter(lambda case: case[2]), st.data())
def test_survivors(case, data):
    check_survivors(*case, data.draw(strategies.cuts(case[0].shape[-1])))


@seeded
@given(cases().filter(lambda case: case[2]), st.data())
def test_ranking_is_exact(case, data):
    logits, adjustments, row = case
    width = logits.shape[-1]
    k = data.draw(st.integers(0, min(width, 70)) | st.integers(0, width))
    wanted = np.concatenate([row.ranked, np.full(k, -1)])[:k]
    for isa in each_isa():
        assert lk.argmax(logits, **adjustments) == row.ranked[0], isa
        ids, values = lk.top_k(logits, k, **adjustments)
        np.testing.assert_array_equal(ids, wanted, isa)
        assert_close(values, np.where(wanted >= 0, row.y[wanted], -np.inf), 1e-45, 6e-8)


@seeded
@given(cases().filter(lambda case: case[2]), strategies.warm_temperatures, st.data())
def test_values_keep_their_bounds(case, temperature, data):
    logits, adjustments, row = case
    settings = {"temperature": temperature, **adjustments}
    target = data.draw(st.integers(0, adjustments.get("vocab_size", len(row.y)) - 1))
    logprobs = reference.log_softmax(row.y, temperature=temperature)
    total = reference.logsumexp(row.y, temperature=temperature)
    entropy = reference.entropy(row.y, temperature=temperature)
    best = row.ranked[:5]
    for _ in each_isa():
        assert_close(lk.logsumexp(logits, **settings), total, 1e-5, 1e-6)
        assert_close(lk.nll(logits, target, **settings), -logprobs[target], 1e-5, 1e-6)
        assert_close(lk.entropy(logits, **settings), entropy, 1e-4, 0)
        ids, values = lk.top_logprobs(logits, len(best), **settings)
        np.testing.assert_array_equal(ids, best)
        assert_close(values, logprobs[best], 1e-5, 1e-6)
        likely = logprobs > -1e8
        found = lk.log_softmax(logits, **settings)
        assert_close(found[likely], logprobs[likely], 2e-5, 1e-5)
        assert (found[~likely] < -9e7).all()


@seeded
@given(fused_rows(), st.sampled_from(["logits", "probs"]))
def test_merge(fused, mode):
    _, members, weights = fused
    weights = np.abs(weights) if mode == "probs" else weights
    wanted = reference.merge(members, weights, mode, errors="mark")
    for _ in each_isa():
        found = lk.merge(members, weights, mode, errors="mark")
        if mode == "logits":
            assert_close(found, wanted, 1e-45, 6e-8 if found.dtype == np.float32 else 0)
        else:
            assert_close(found[wanted > -1e8], wanted[wanted > -1e8], 2e-5, 1e-5)
            assert (found[wanted <= -1e8] < -9e7).all()


@seeded
@given(fused_rows(), st.sampled_from([1e-6, 0.1, 0.7]), st.booleans())
def test_plausibility(fused, share, weightless):
    _, members, weights = fused
    weights[0] *= not weightless
    plausible = reference.filter_logits(members[0], min_p=share) > -np.inf
    masked = [np.where(plausible, member.astype(np.float64), -np.inf) for member in members]
    wanted = reference.merge(masked, weights, errors="mark")
    rows = lk.Rows.merged(members, weights, plausibility=share)
    for _ in each_isa():
        assert lk.argmax(rows, errors="mark") == reference.argmax(wanted, errors="mark")
        assert_close(lk.merge([rows], errors="mark"), wanted, 1e-45, 6e-8)


LARGE_CUTS = [
    {},
    {"top_p": 0.95},
    {"top_p": 0.3, "temperature": 1.4},
    {"top_p": 0.01},
    {"top_p": 0.9, "min_p": 0.02, "temperature": 0.7, "temperature_last": True},
    {"top_k": 40, "top_p": 0.95, "min_p": 0.05, "temperature": 0.8},
    {"top_k": 1500},
    {"top_k": 50_000, "top_p": 0.8},
]


@pytest.mark.parametrize("shape", ["normal", "zipf", "tied", "equal", "rising"])
@pytest.mark.parametrize("dtype", [np.float32, strategies.DTYPES[2]])
def test_rows_of_real_size(shape, dtype):
    logits = strategies.SHAPES[shape](np.random.default_rng(0), 151_936).astype(dtype)
    row = contract.read(logits)
    for cuts in LARGE_CUTS:
        check_draws(logits, {}, row, cuts, {"seed": 5, "step": 0, "sequence": 0}, steps=2)
        check_survivors(logits, {}, row, cuts)


@pytest.mark.parametrize("softcap", [None, 30.0])
def test_top_p_a_hair_from_the_cut(softcap):
    """Float32 cannot settle these, so each must reach the exact path."""
    logits = strategies.SHAPES["zipf"](np.random.default_rng(1), 20_000).astype(np.float32)
    adjustments = {"softcap": softcap} if softcap else {}
    row = contract.read(logits, **adjustments)
    through = np.cumsum(np.exp(contract.log_weights(row, 1.0)))
    for step in range(40):
        noise = {"seed": 3, "step": step, "sequence": 0}
        rank = int(contract.scores(row, 1.0, **noise).argmax())
        for nudge in (1 - 1e-8, 1 + 1e-8) if rank else ():
            cuts = {"top_p": through[rank - 1] / through[-1] * nudge}
            for _ in each_isa():
                won = lk.sample(logits, **adjustments, **cuts, **noise) == row.ranked[rank]
                assert won == (nudge > 1)
            check_survivors(logits, adjustments, row, cuts)


@pytest.mark.parametrize("width", [1000, 262_144, 1 << 22])
def test_logsumexp_holds_at_any_width(width):
    rng = np.random.default_rng(width)
    # The last is the worst case for a float32 sum: equal terms, far under the best.
    for logits in rng.normal(size=width) * 3, np.zeros(width), np.r_[0, np.full(width, -13.7)]:
        logits = logits.astype(np.float32)
        wanted = np.log(np.exp(logits.astype(np.float64) / 0.9).sum())
        for _ in each_isa():
            assert abs(lk.logsumexp(logits, temperature=0.9) - wanted) <= 1e-5


@seeded
@given(strategies.rows(), st.data())
def test_a_tokens_report(logits, data):
    target, row = data.draw(st.integers(0, len(logits) - 1)), contract.read(logits)
    rank = [*np.flatnonzero(row.ranked == target) + 1, -1][0]
    for _ in each_isa():
        logprob, found_rank, top_ids, _ = report_tokens(logits, target, 1)
        assert (found_rank, top_ids[0]) == (rank, row.ranked[0])
        assert_close(logprob, -reference.nll(logits, target), 1e-5, 1e-6)


def test_float64_gives_float64_precision():
    logits = np.random.default_rng(2).normal(size=(3, 999)) * 5
    for _ in each_isa():
        for name in "logsumexp", "entropy", "log_softmax":
            assert_close(getattr(lk, name)(logits), getattr(reference, name)(logits), 1e-13, 1e-13)
        assert_close(lk.softcap(logits, 3.0), reference.softcap(logits, 3.0), 0, 1e-15)
        assert_close(
            lk.merge(logits, mode="probs"), reference.merge(logits, mode="probs"), 1e-13, 0
        )
