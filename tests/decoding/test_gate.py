"""The gate on callables: right ones pass, planted faults fail, and weak runs say so."""

from collections import Counter
from functools import partial

import numpy as np
import pytest
from decoding.toy_speculation import TARGET, VOCAB, plain, speculative
from scipy import stats

import logitkit as lk
from logitkit.decoding.gate import chi_square
from logitkit.decoding.gate.histograms import compare

pytestmark = pytest.mark.model  # Each test runs a toy model thousands of times.

coupled = partial(speculative, rule="coupled")
ratio = partial(speculative, rule="ratio")


def verdicts(report):
    return {name: check.verdict for name, check in report.checks.items()}


def chain(*probabilities):
    """Every token is followed by this distribution."""
    row = np.pad(probabilities, (0, VOCAB - len(probabilities)), constant_values=1e-12)
    return np.tile(np.log(row), (VOCAB, 1))


@pytest.mark.parametrize("degrees", [1, 2, 3, 4, 9, 50, 401, 4000])
@pytest.mark.parametrize("probability", [0.5, 0.999])
def test_the_quantile_is_scipys(probability, degrees):
    expected = stats.chi2.ppf(probability, degrees)
    assert chi_square.quantile(probability, degrees) == pytest.approx(expected, rel=1e-9)


def test_the_statistic_is_scipys_on_the_pooled_table():
    result = compare(
        1, Counter({0: 60, 1: 27, 2: 7, 3: 6}), Counter({0: 40, 1: 50, 2: 3, 3: 3, 4: 4})
    )
    expected = stats.chi2_contingency([[60, 27, 7, 6], [40, 50, 3, 7]])
    assert result.statistic == pytest.approx(expected.statistic)
    assert result.degrees_of_freedom == expected.dof == 3
    assert result.bound == pytest.approx(16.266, abs=1e-3)
    assert (result.total_variation, result.support, result.pooled) == (0.27, 5, 0.065)


def test_false_alarms_are_rare_and_the_resolution_is_seen_half_the_time():
    random, even = np.random.default_rng(0), np.full(10, 0.1)

    def position(other):
        arms = (random.multinomial(2000, p).tolist() for p in (even, other))
        return compare(1, *(Counter(dict(enumerate(arm))) for arm in arms))

    assert sum(position(even).failed for _ in range(2000)) <= 7
    shifted = even + np.resize([1, -1], 10) * position(even).resolution / 5
    assert 0.35 < np.mean([position(shifted).failed for _ in range(400)]) < 0.6


@pytest.mark.parametrize("cuts", [{}, {"top_k": 4, "top_p": 0.9}])
def test_right_implementations_pass(cuts):
    report = lk.gate(plain, coupled, **cuts)
    assert verdicts(report) == dict.fromkeys(["t0", "tiny", "same", "hist"], "pass")
    assert report
    assert all(c.accepted and c.rejections and not c.notes for c in report.checks.values())
    report = lk.gate(plain, ratio, rule="ratio", **cuts)
    assert verdicts(report) == dict.fromkeys(["t0", "tiny", "hist"], "pass")


def test_always_accepting_fails_every_test():
    report = lk.gate(plain, partial(coupled, fault="always accepts"))
    assert set(verdicts(report).values()) == {"fail"}
    assert not report
    assert "token 4 at position 3" in report.checks["t0"].notes[0]
    assert "over the bound" in str(report)


@pytest.mark.parametrize("fault", ["resamples from p", "tests with the draft's noise"])
def test_faults_of_the_ratio_rule_show_only_in_hist(fault):
    report = lk.gate(plain, partial(ratio, fault=fault), rule="ratio")
    assert verdicts(report) == {"t0": "pass", "tiny": "pass", "hist": "fail"}


@pytest.mark.parametrize("fault", [None, "resamples with the draft's noise"])
def test_reused_noise_in_the_residual_draw(fault):
    # The fault only shifts mass within the residual, from tokens that the draft likes.
    table, draft = chain(0.01, 0.74, 0.25), chain(0.5, 0.49, 0.01)
    drafted = partial(ratio, table=table, draft=draft, fault=fault)
    report = lk.gate(partial(plain, table=table), drafted, "hist", temperature=1)
    assert report.verdict == ("fail" if fault else "pass")


def test_the_ratio_rule_is_not_the_same_text():
    assert verdicts(lk.gate(plain, ratio, ["same", "hist"])) == {"same": "fail", "hist": "pass"}


def test_t0_catches_cuts_that_turn_sampling_on():
    def careless(prompt, *, temperature, **options):
        return plain(prompt, temperature=1 if "top_k" in options else temperature, **options)

    assert "plain run with cuts" in lk.gate(careless, coupled, "t0").checks["t0"].notes[0]
    assert "drafted run with cuts" in lk.gate(plain, careless, "t0").checks["t0"].notes[0]


def test_tiny_catches_a_floor_under_the_temperature():
    def floored(prompt, *, temperature, **options):
        return coupled(prompt, temperature=temperature and max(temperature, 0.3), **options)

    report = lk.gate(plain, floored, ["t0", "tiny"], logits=logits_of(TARGET))
    assert verdicts(report) == {"t0": "pass", "tiny": "fail"}


def logits_of(table):
    return lambda prompt, tokens: table[[0, *tokens[:-1]]]


def test_a_tie_is_no_failure_but_excuses_nothing_after_it():
    table = TARGET.copy()
    table[0, 7] = table[0].max()
    tied, drafted = partial(plain, table=table), partial(coupled, table=table)
    check = lk.gate(tied, drafted, "tiny", logits=logits_of(table)).checks["tiny"]
    assert check.verdict == "pass"
    assert "at a tie" in check.notes[0]
    assert "give logits" in lk.gate(tied, drafted, "tiny").checks["tiny"].notes[-1]

    with pytest.raises(ValueError, match="one row for each of the 32 new tokens"):
        lk.gate(tied, drafted, "tiny", logits=lambda prompt, tokens: table[[0, *tokens]])

    def wrong_later(prompt, **options):
        return [7, int(table[7].argmin())]

    check = lk.gate(tied, wrong_later, "tiny", logits=logits_of(table)).checks["tiny"]
    assert check.verdict == "fail"
    assert check.notes[0].endswith("at 2 is not at the top.")


def test_a_text_that_ends_early_fails():
    report = lk.gate(plain, lambda prompt, **options: plain(prompt, **options)[:-1], seeds=300)
    assert set(verdicts(report).values()) == {"fail"}
    assert "the end of the text came 300 times" in report.checks["hist"].notes[0]


def test_the_arms_get_disjoint_seeds_and_a_fresh_prompt():
    seeds, steps = ([], []), []

    def record(arm, prompt, *, seed, **options):
        assert (prompt, options) == ([5], {"max_tokens": 2, "temperature": 0.8, "top_k": 3})
        prompt.append(1)
        seeds[arm].append(seed)
        return [0]

    options = {"prompt": [5], "seeds": 3, "first_seed": 10, "positions": 2, "top_k": 3}
    arms = partial(record, 0), partial(record, 1)
    lk.gate(*arms, "hist", progress=lambda *step: steps.append(step), **options)
    assert seeds == ([10, 12, 14], [11, 13, 15])
    assert steps == [("hist", done, 6) for done in range(1, 7)]


def scattered(prompt, *, seed, max_tokens, **settings):
    return np.random.default_rng(seed).integers(10**6, size=max_tokens)


def mostly_scattered(prompt, *, seed, **options):
    return scattered(prompt, seed=seed, **options) * (seed % 50 > 1)


@pytest.mark.parametrize(
    ("arms", "options", "cause"),
    [
        ((plain, partial(coupled, draft=TARGET)), {"seeds": 300}, "never rejected"),
        ((plain, partial(coupled, draft=-TARGET)), {"tests": "t0"}, "never accepted"),
        ((plain, coupled), {"tests": "hist", "seeds": 40}, "Too few seeds"),
        ((scattered, scattered), {"tests": "hist"}, "one pooled cell"),
        ((mostly_scattered, mostly_scattered), {"tests": "hist"}, "Too few seeds"),
        ((plain, coupled), {"tests": ["same", "hist"], "top_k": 1, "seeds": 300}, "gave the same"),
        ((lambda *_, **__: [],) * 2, {"tests": ["t0", "tiny"]}, "is empty"),
    ],
)
def test_a_test_without_power_does_not_pass(arms, options, cause):
    report = lk.gate(*arms, **options)
    assert not report
    for check in report.checks.values():
        assert check.verdict == "inconclusive"
        assert cause in " ".join(check.notes)
    assert str(report).endswith("gate: inconclusive")


def test_bare_tokens_pass_with_a_remark():
    check = lk.gate(plain, plain, "same").checks["same"]
    assert (check.verdict, check.accepted) == ("pass", None)
    assert "gave no counts" in check.notes[0]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"tests": "t1"}, ValueError, "tests must be among"),
        ({"tests": []}, ValueError, "tests must be among"),
        ({"tests": "same", "rule": "ratio"}, ValueError, "needs the coupled rule"),
        ({"rule": "exact"}, ValueError, "rule must be"),
        ({"seeds": 0}, ValueError, "seeds must be from 1 to"),
        ({"positions": 1.5}, TypeError, "positions must be an integer"),
        ({"first_seed": 2**64 - 5}, ValueError, "first_seed must be"),
        ({"temperature": 0}, ValueError, "above 0"),
        ({"top_p": 7}, ValueError, "top_p"),
        ({"tests": "t0", "seeds": 10}, ValueError, "seeds applies only to hist"),
        ({"draft_length": 2}, ValueError, "for an engine"),
        ({"progress": True}, TypeError, "progress must be callable"),
        ({"drafted": "lookup"}, TypeError, "two callables"),
        ({"drafted": lambda *_, **__: "text"}, TypeError, "drafted callable must return token ids"),
        ({"drafted": lambda *_, **__: None}, TypeError, "drafted callable must return token ids"),
        ({"drafted": lambda *_, **__: [1] * 33}, ValueError, "33 tokens for max_tokens=32"),
        ({"drafted": lambda *_, **__: {"tokens": [1]}}, ValueError, "must have the keys"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        lk.gate(**{"plain": plain, "drafted": coupled} | options)
