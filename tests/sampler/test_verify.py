"""Both rules against the reference, and against the target's distribution."""

import numpy as np
import pytest
from hypothesis import given, strategies as st
from scipy import stats
from support import strategies
from support.isas import each_isa
from support.stages import ALL_STAGES, ALPHABET, histories, settings_with
from support.strategies import seeded

import logitkit as lk
from logitkit import reference

RULES = ["coupled", "ratio", "ratio, certain"]


@seeded
@given(
    st.sampled_from(list(ALL_STAGES)).flatmap(settings_with),
    histories,
    st.sampled_from(RULES),
    st.data(),
)
def test_against_the_reference(settings, prompt, rule, data):
    rng, width = data.draw(strategies.generators()), ALPHABET + data.draw(strategies.widths())
    length, dtype = (
        data.draw(st.integers(0, 4)),
        data.draw(st.sampled_from([np.float32, np.float64])),
    )
    logits = (rng.normal(size=(length + 1, width)) * 3 + 9 * (np.arange(width) < ALPHABET)).astype(
        dtype
    )
    drafts = (logits[:-1] + rng.normal(size=(length, width)) * 0.5).astype(dtype)
    tokens = lk.sample(drafts, seed=1, step=0).tolist()
    options = {"rule": rule.split(",")[0], "draft_logits": drafts if rule == "ratio" else None}
    spec = reference.Sampler(2, **settings)
    spec.reset(prompt)
    try:
        wanted = reference.verify(spec, logits, tokens, **options)
    except lk.LogitsError:
        wanted = None
    for isa in each_isa():
        sampler = lk.Sampler(2, **settings)
        sampler.reset(prompt)
        if wanted is None:
            with pytest.raises(lk.LogitsError):
                lk.verify(sampler, logits, tokens, **options)
        else:
            assert lk.verify(sampler, logits, tokens, **options) == wanted, isa
            assert (sampler.state()["controls"] or [spec.feedback])[-1] == pytest.approx(
                spec.feedback
            )
        assert sampler.tokens == (wanted or [])


def test_coupled_text_is_plain_text_whatever_the_draft():
    rng = np.random.default_rng(0)
    rows = (rng.normal(size=(200, 50)) * 3).astype(np.float32)
    settings = {"frequency_penalty": 0.5, "dry_multiplier": 1, "mirostat": 2}
    plain, drafted, rounds = lk.Sampler(1, **settings), lk.Sampler(1, **settings), 0
    text = [plain.sample(row) for row in rows]
    while (done := len(drafted.tokens)) < 190:
        draft = np.where(rng.random(4) < 0.7, text[done : done + 4], rng.integers(50, size=4))
        lk.verify(drafted, rows[done : done + 5], draft)
        rounds += 1
    assert drafted.tokens == text[:done]
    assert 40 < rounds < 120


TARGET, DRAFT, SEEDS = np.array([0.1, 0.45, 0.45]), np.array([0.6, 0.35, 0.05]), 6000


def ratio_texts(verify_against):
    """Three tokens for each seed, in rounds of two draft tokens."""
    samplers = [lk.Sampler(seed) for seed in range(SEEDS)]
    while short := [sampler for sampler in samplers if len(sampler.tokens) < 3]:
        drafters = [sampler.copy() for sampler in short]
        rows = np.broadcast_to(np.log(DRAFT), (len(short), 3))
        tokens = np.stack([lk.sample_batch(drafters, rows) for _ in range(2)], axis=1)
        logits = np.broadcast_to(np.log(TARGET), (len(short), 3, 3))
        q = np.broadcast_to(np.log(verify_against), (len(short), 2, 3))
        lk.verify(short, logits, tokens, rule="ratio", draft_logits=q)
    return np.array([sampler.tokens[:3] for sampler in samplers])


def p_values(texts):
    counts = [np.bincount(column, minlength=3) for column in texts.T]
    pairs = np.bincount(3 * texts[:, 0] + texts[:, 1], minlength=9)
    singles = [stats.chisquare(each, SEEDS * TARGET).pvalue for each in counts]
    return [*singles, stats.chisquare(pairs, SEEDS * np.outer(TARGET, TARGET).ravel()).pvalue]


def test_the_ratio_rule_gives_the_targets_frequencies():
    assert min(p_values(ratio_texts(DRAFT))) > 1e-3


def test_a_wrong_q_is_rejected():
    assert max(p_values(ratio_texts(np.array([0.4, 0.45, 0.15])))) < 1e-6


@pytest.mark.parametrize("rule", ["coupled", "ratio"])
def test_a_batch_with_short_drafts_and_an_end_token(rule):
    logits = np.broadcast_to(np.eye(4, 90_000, dtype=np.float32) * 99, (5, 4, 90_000))
    samplers = [lk.Sampler(end_tokens=[1] if row == 4 else []) for row in range(5)]
    drafts = [[0, 1, 2], [0, 7, 2], [0, -1, -1], [-1, -1, -1], [0, 1, 2]]
    wanted = [[0, 1, 2, 3], [0, 1], [0, 1], [0], [0, 1]]
    assert lk.verify(samplers, logits, drafts, rule=rule) == wanted
    assert [sampler.tokens for sampler in samplers] == wanted


def test_rows_after_a_miss_are_not_read():
    assert lk.verify(lk.Sampler(temperature=0), [[0, 9], [np.nan, 0]], [0]) == [1]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"logits": [[9, 0], [9, 0], [0, np.nan]]}, "row 2: the logit of token 1 is NaN"),
        ({"logits": np.zeros((2, 2))}, "3 rows for each of 1 drafts of 2 tokens"),
        ({"tokens": [0, 2]}, r"draft tokens must be in \[0, 2\) or -1, got 2"),
        ({"tokens": [-1, 0]}, "a token follows it"),
        ({"rule": "block"}, "rule must be"),
        ({"draft_logits": np.zeros((2, 2))}, 'is for rule="ratio"'),
        ({"rule": "ratio", "draft_logits": np.zeros((3, 2))}, "draft_logits must have a row of 2"),
        ({"rule": "ratio", "draft_logits": [[0, 0], [-np.inf, 0]]}, "was not drawn from"),
        ({"rule": "ratio", "draft_logits": [[0, 0], [0, np.nan]]}, "not finite"),
    ],
)
def test_bad_arguments_change_nothing(changes, message):
    sampler = lk.Sampler(temperature=0)
    with pytest.raises(ValueError, match=message):
        lk.verify(sampler, **{"logits": [[9, 0]] * 3, "tokens": [0, 0], **changes})
    assert sampler.tokens == []
