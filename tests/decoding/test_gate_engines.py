"""The gate on engines."""

import numpy as np
import pytest
from decoding.hash_engine import HashEngine

import logitkit as lk
from logitkit.kernels import Rows

pytestmark = pytest.mark.model  # Each test runs a toy model thousands of times.

QUICK = {"prompt": "abcabdabcab", "max_tokens": 24}


class Model(HashEngine):
    """`blur` sets how far it is from the target. `wobble` moves the rows of a feed of several."""

    def __init__(self, blur=0.0, wobble=0.0):
        super().__init__(padding=0, max_outputs=16)
        self.blur, self.wobble = blur, wobble

    def row(self, tokens):
        blur = np.random.default_rng([1, len(tokens), *tokens]).normal(0, 1, self.vocab_size)
        return super().row(tokens) / 2 + self.blur * blur

    def feed(self, feeds):
        table = super().feed(feeds).buffers[0].copy()
        table[:, 0] += self.wobble * (len(table) > 1)
        return Rows(table)


class Tied(Model):
    def row(self, tokens):
        row = super().row(tokens)
        row[row.argmin()] = row.max()
        return row


class Forgetful(Model):
    """Rejected tokens stay in its cache."""

    def truncate(self, sequence, length):
        return super().truncate(sequence, 0) if length == 0 else length


@pytest.mark.parametrize("rule", ["coupled", "ratio"])
@pytest.mark.parametrize("draft", ["lookup", "model"])
def test_drafting_passes(draft, rule):
    target = Model()
    report = lk.gate(target, Model(1) if draft == "model" else draft, rule=rule, seeds=600, **QUICK)
    assert report.passed, str(report)
    assert all(check.logit_difference is None for check in report.checks.values())


def test_hist_reads_the_prompt_once():
    target = Model()
    lk.gate(target, "lookup", "hist", prompt="abcabd" * 9, seeds=50)
    assert target.fed < 100 * 15


def test_a_draft_that_is_the_target_proves_little():
    report = lk.gate(Model(), Model(), "same", **QUICK)
    assert report.verdict == "inconclusive"
    assert "never rejected" in str(report)


def test_an_engine_tells_its_own_ties():
    report = lk.gate(Tied(), Model(), "tiny", **QUICK)
    assert report.passed
    assert "at a tie" in str(report)


def test_a_failure_names_logits_that_depend_on_the_batch():
    report = lk.gate(Model(wobble=3), Model(1), seeds=200, **QUICK)
    for check in report.checks.values():
        assert check.verdict == "fail"
        assert check.logit_difference == pytest.approx(3)
        assert "differed by up to 3 " in check.notes[-1]


def test_a_failure_clears_logits_that_do_not():
    check = lk.gate(Forgetful(), Model(1), "t0", prompt="ab", max_tokens=12).checks["t0"]
    assert (check.verdict, check.logit_difference) == ("fail", 0)
    assert "were identical" in check.notes[-1]


def test_a_failure_at_the_end_of_the_context_is_examined():
    report = lk.gate(Model(wobble=30), Model(1), "t0", prompt="abc" * 19)
    assert report.checks["t0"].logit_difference == pytest.approx(30)


@pytest.mark.parametrize(
    ("draft", "options", "message"),
    [
        (None, {}, "draft"),
        ("ngram", {}, "draft"),
        ("lookup", {"draft_length": 0}, "draft_length must be from 1 to"),
        ("lookup", {"logits": print}, "for callables"),
        ("lookup", {"prompt": [99]}, "token id"),
    ],
)
def test_bad_arguments_raise_before_the_model_runs(draft, options, message):
    target = Model()
    with pytest.raises((TypeError, ValueError), match=message):
        lk.gate(target, draft, **QUICK | options)
    assert not target.fed
