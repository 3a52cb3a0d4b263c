"""Every stage, in any order and on every instruction set, against the reference."""

import numpy as np
import pytest
from hypothesis import given, strategies as st
from support import strategies
from support.isas import each_isa
from support.stages import (
    ALL_STAGES,
    ALPHABET,
    HISTORY_STAGES,
    histories,
    logit_rows,
    settings_with,
)
from support.strategies import seeded
from support.tolerance import TOLERANCE

import logitkit as lk
from logitkit import reference
from logitkit.reference import stages

# Where a token may lie on a cut, the contract lets the cut's setting move by the tolerance.
NUDGED = ["top_p", "min_p", "typical_p", "top_n_sigma", "top_h", "epsilon_cutoff", "eta_cutoff"]
NUDGED += ["xtc_threshold"]


def possible(ids, logprobs):
    """A dynamic temperature can be 1e-40, and then all but the best token are as good as cut."""
    return {token: logprob for token, logprob in zip(ids, logprobs, strict=True) if logprob > -1e12}


def reported(sampler):
    return possible(sampler.logprobs.top_ids, sampler.logprobs.top_logprobs)


def outcome(spec, logits):
    with np.errstate(all="ignore"):
        row, temperature, _ = spec.distribution(logits)
        return possible(row.ranked.tolist(), stages.log_probabilities(row, temperature))


def is_on_an_edge(spec, logits, wanted):
    """Whether a nudge within the tolerance changes the reference's survivors."""
    for name in NUDGED:
        value = getattr(spec.settings, name)
        for factor in (1 - TOLERANCE, 1 + TOLERANCE) if value and value != 1 else ():
            setattr(spec.settings, name, value * factor)
            changed = outcome(spec, logits).keys() != wanted.keys()
            setattr(spec.settings, name, value)
            if changed:
                return True
    return False


def check_text(settings, logits, prompt, forced, seed, steps):
    spec = reference.Sampler(seed, **settings)
    reporting = lk.Sampler(seed, logprobs=len(logits), final_logprobs=True, **settings)
    samplers = [lk.Sampler(seed, **settings), reporting]
    for each in spec, *samplers:
        each.reset(prompt)
        for token in forced:
            each.accept(token)
    for _ in range(steps):
        try:
            wanted = outcome(spec, logits)
        except lk.LogitsError:
            assert [each.sample(logits, errors="mark") for each in samplers] == [-1, -1]
            return
        twin = reporting.copy()
        twin.sample(logits)
        if reported(twin).keys() != wanted.keys() and is_on_an_edge(spec, logits, wanted):
            return
        token = spec.sample(logits)
        for isa in each_isa():
            assert [each.sample(logits) for each in samplers] == [token, token], isa
            report, found = reporting.logprobs, reported(reporting)
            assert found.keys() == wanted.keys(), isa
            expected = [wanted[each] for each in found]
            np.testing.assert_allclose(list(found.values()), expected, rtol=1e-6, atol=1e-5)
            assert report.top_logprobs[report.rank - 1] == report.logprob
            assert report.top_ids[report.rank - 1] == token
            for each in samplers:
                each.rewind(1)
        for each in samplers:
            each.sample(logits)
        if spec.settings.mirostat or spec.settings.adaptive_target is not None:
            assert samplers[0].state()["controls"][-1] == pytest.approx(spec.feedback, abs=1e-9)


@pytest.mark.parametrize("stage", ALL_STAGES)
@strategies.settings(seeded, max_examples=seeded.max_examples // 8)
@given(data=st.data())
def test_stage(stage, data):
    logits = data.draw(logit_rows())
    settings = data.draw(settings_with(stage))
    if data.draw(st.integers(0, 3)) == 3:
        settings |= data.draw(strategies.adjustments(len(logits)))
        if not 1 <= settings.get("softcap", 1) <= 50:
            del settings["softcap"]
    prompt, forced = data.draw(histories), data.draw(histories)
    check_text(settings, logits, prompt, forced, data.draw(st.integers(0, 99)), steps=3)


@seeded
@given(
    st.sampled_from(list(HISTORY_STAGES)).flatmap(lambda name: settings_with(name, HISTORY_STAGES)),
    st.data(),
)
def test_any_mix_of_accepting_rewinding_and_copying(settings, data):
    logits, prompt, text = np.linspace(-1, 1, ALPHABET + 1), data.draw(histories), []
    sampler = lk.Sampler(1, logprobs=len(logits), final_logprobs=True, **settings)
    sampler.reset(prompt)
    for _ in range(4):
        for token in (more := data.draw(histories)):
            sampler.accept(token)
        text += more
        sampler = sampler.copy() if data.draw(st.booleans()) else sampler
        sampler.rewind(back := data.draw(st.integers(0, len(text))))
        del text[len(text) - back :]
        spec = reference.Sampler(1, **settings)
        spec.reset(prompt)
        spec.tokens = list(text)
        try:
            wanted = outcome(spec, logits)
        except lk.LogitsError:
            assert sampler.sample(logits, errors="mark") == -1
            continue
        text.append(sampler.sample(logits))
        assert reported(sampler) == pytest.approx(wanted)
        assert sampler.tokens == text


@pytest.mark.parametrize("window", [-1, 513, 700])
def test_dry_as_the_history_outgrows_a_long_window(window):
    text = np.random.default_rng(0).integers(0, 3, 900).tolist()
    settings = {"dry_multiplier": 0.01, "dry_window": window, "no_repeat_ngram_size": 9}
    for length in 512, 513, 514, 699, 700, 701, 900:
        check_text(settings, np.zeros(5, np.float32), text[:300], text[300:length], 1, steps=1)


@pytest.mark.parametrize(
    "settings",
    [
        {"typical_p": 0.9},
        {"top_n_sigma": 3},
        {"eta_cutoff": 3e-4},
        {"top_p": 0.5, "min_keep": 30},
        {"xtc_probability": 1, "xtc_threshold": 0.02, "top_p": 0.9, "order": ["xtc", "top_p"]},
        {"mirostat": 1},
        {"mirostat": 2},
        {"adaptive_target": 0.3},
        {"dynatemp_range": 0.5, "frequency_penalty": 0.3},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_rows_of_real_size(settings):
    rng = np.random.default_rng(0)
    logits = strategies.SHAPES["zipf"](rng, 128_256).astype(np.float32)
    check_text(settings, logits, rng.integers(0, 9000, 1000).tolist(), [], 1, steps=1)


def test_a_late_penalty_that_gives_nan_refuses_the_row():
    huge = {"repetition_penalty": 2.3e-308, "frequency_penalty": 1e308, "presence_penalty": 1e308}
    for kind in lk.Sampler, reference.Sampler:
        sampler = kind(1, top_k=2, order=["top_k", "penalties"], **huge)
        sampler.reset([1])
        with pytest.raises(lk.LogitsError):
            sampler.sample(np.array([0.0, 5, 4]))


def test_adaptive_p_gives_the_published_curve():
    """Worked by hand from `5 - 10 d^2 / (1 + d)`, with `d = |p - aim| / 0.3`."""
    row = np.log([0.7, 0.25, 0.05])
    sampler = lk.Sampler(
        1, adaptive_target=0.1, adaptive_decay=0.5, logprobs=3, final_logprobs=True
    )
    assert sampler.sample(row, draw=0.0) == 2
    assert sampler.logprobs.top_ids == [2, 1, 0]
    wanted = np.array([-5 / 21, -5 / 3, -40 / 3])
    assert sampler.logprobs.top_logprobs == pytest.approx(
        wanted - np.logaddexp.reduce(wanted), abs=1e-9
    )
    # The mean is now 0.075, so the aim is 0.125.
    sampler.sample(row)
    wanted = np.array([-1 / 2, -125 / 102, -529 / 42])
    assert sampler.logprobs.top_logprobs == pytest.approx(
        wanted - np.logaddexp.reduce(wanted), abs=1e-9
    )
