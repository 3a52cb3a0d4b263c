"""`Sampler.explain` shows the draw that `sample` would make, and changes nothing."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, strategies as st
from support.stages import ALL_STAGES, histories, logit_rows, settings_with
from support.strategies import seeded

import logitkit as lk

ROW = np.log([0.4, 0.3, 0.15, 0.1, 0.05])


def summary(explanation):
    return [(each.name, each.tokens, round(each.probability, 9)) for each in explanation.stages]


def test_each_stage_worked_by_hand():
    settings = {"top_k": 3, "top_p": 0.6, "temperature": 0.5, "temperature_last": True}
    sampler = lk.Sampler(1, presence_penalty=np.log(8), logit_bias={4: -np.inf}, **settings)
    sampler.reset([0])
    found = sampler.explain(ROW, top=2)
    assert summary(found) == [
        ("model", 5, 1),
        ("masks, biases and bans", 4, 0.95),
        ("presence_penalty=2.0794415", 4, 0.95),
        ("top_k=3", 3, 0.55),
        ("top_p=0.6", 2, 0.45),
        ("temperature=0.5", 2, 0.45),
    ]
    penalty, last = found.stages[2], found.stages[-1]
    assert [each.token for each in penalty.before + penalty.after] == [0, 1, 1, 2]
    assert [each.probability for each in last.before + last.after] == pytest.approx(
        [2 / 3, 1 / 3, 0.8, 0.2]
    )
    assert " ".join(str(found).splitlines()[4].split()) == "top_k=3 3 55.0% #1 54.5% #2 27.3%"


@seeded
@given(st.sampled_from(list(ALL_STAGES)).flatmap(settings_with), logit_rows(), histories)
def test_the_last_stage_is_the_draws_own(settings, logits, history):
    sampler = lk.Sampler(5, logprobs=3, final_logprobs=True, **settings)
    sampler.reset(history)
    if (
        sampler.sample(logits, errors="mark") < 0
        or sampler.copy().sample(logits, errors="mark") < 0
    ):
        with pytest.raises(lk.LogitsError):
            sampler.explain(logits)
        return
    before = sampler.state(), sampler.logprobs
    found = sampler.explain(logits, top=3)
    assert (sampler.state(), sampler.logprobs) == before
    assert found.picked.token == sampler.sample(logits)
    report, shares = sampler.logprobs, [each.probability for each in found.stages[-1].after]
    assert shares == pytest.approx(np.exp(report.top_logprobs), rel=2e-5)
    assert found.picked.probability == pytest.approx(np.exp(report.logprob), rel=2e-5)
    counts = [each.tokens for each in found.stages]
    assert counts == sorted(counts, reverse=True)
    assert all(each.name for each in found.stages)


def test_a_processor_is_called_once_and_has_its_place():
    calls = []

    def ban_the_best(tokens, logits):
        calls.append(tokens.tolist())
        logits[logits.argmax()] = -np.inf

    sampler = lk.Sampler(1, processors=[ban_the_best], repetition_penalty=9, temperature=0)
    sampler.reset([0])
    found = sampler.explain(ROW, mask=np.arange(5) != 2)
    assert summary(found)[1:] == [
        ("masks, biases and bans", 4, 0.85),
        ("repetition_penalty=9", 4, 0.85),
        ("processors", 3, 0.55),
        ("temperature=0", 1, 0.1),
    ]
    assert (found.picked.token, calls) == (3, [[0]])


def test_texts_stay_text():
    texts = ["<script>", "a\n\x1b[2Jb", "&", "", "é"]
    found = lk.Sampler(1, top_k=4).explain(ROW, SimpleNamespace(decode=lambda ids: texts[ids[0]]))
    assert [each.text for each in found.stages[0].after] == texts
    assert len(str(found).splitlines()) == 4
    assert "\x1b" not in str(found)
    page = found._repr_html_()
    assert "<script>" not in page
    assert "&lt;script&gt;" in page
    assert "width:64.0px" in page


@pytest.mark.parametrize(
    ("logits", "arguments", "message"),
    [
        (np.zeros((2, 5)), {}, "one row"),
        (ROW, {"top": -1}, "top must"),
        (ROW, {"tokenizer": "gpt2"}, "tokenizer must"),
        (np.array([0, np.nan]), {}, "NaN"),
    ],
)
def test_mistakes(logits, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        lk.Sampler(1).explain(logits, **arguments)
