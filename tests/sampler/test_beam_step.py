"""The beam kernel against the reference."""

import numpy as np
import pytest
from hypothesis import given, strategies as st
from support import strategies
from support.isas import each_isa
from support.stages import ALPHABET, HISTORY_STAGES, histories, settings_with
from support.strategies import seeded

import logitkit as lk
from logitkit import reference
from logitkit.sampler.beams import extend

CUTS = st.fixed_dictionaries(
    {},
    optional={
        "temperature": st.floats(0.3, 3),
        "top_k": st.integers(1, 60),
        "top_p": st.sampled_from([0.3141, 0.9013]),
        "softcap": st.just(12.0),
    },
)


@seeded
@given(st.sampled_from(list(HISTORY_STAGES)), CUTS, st.integers(1, 40), st.data())
def test_the_best_extensions(stage, cuts, k, data):
    rng, width = data.draw(strategies.generators()), ALPHABET + data.draw(strategies.widths())
    adjustments = data.draw(strategies.adjustments(width))
    settings = data.draw(settings_with(stage, HISTORY_STAGES)) | cuts
    settings |= {name: adjustments[name] for name in adjustments.keys() & {"logit_bias", "mask"}}
    prompts = data.draw(st.lists(histories, min_size=1, max_size=4))
    logits = rng.normal(size=(len(prompts), width)) * 2 + 5 * (np.arange(width) < ALPHABET)
    logits = logits.astype(data.draw(st.sampled_from(strategies.DTYPES)))
    scores = (-3 * rng.random(len(prompts))).tolist()
    samplers, wanted = [], []
    for prompt, row, score in zip(prompts, logits, scores, strict=True):
        samplers.append(lk.Sampler(0, **settings))
        spec = reference.Sampler(0, **settings)
        for each in samplers[-1], spec:
            each.reset(prompt)
        wanted.append(score + reference.beam_logprobs(spec, row))
    best = np.sort(wanted, axis=None)[::-1][:k]
    close = {"abs": 6e-5, "rel": 1e-9}  # a repetition penalty of 5 multiplies the total's 1e-5
    for _ in each_isa():
        found = extend(samplers, logits, scores, k)
        assert [each.score for each in found] == pytest.approx(best[best > -np.inf], **close)
        assert len({each[2:] for each in found}) == len(found)
        for score, logprob, beam, token in found:
            assert score == scores[beam] + logprob == pytest.approx(wanted[beam][token], **close)


def test_ties_go_to_the_earlier_beam_and_the_lower_id():
    found = extend([lk.Sampler(), lk.Sampler()], np.zeros((2, 3), np.float32), [0.0, 0.0], 4)
    assert [each[2:] for each in found] == [(0, 0), (0, 1), (0, 2), (1, 0)]


def test_a_bad_row_is_named():
    with pytest.raises(lk.LogitsError, match="row 1"):
        extend([lk.Sampler(), lk.Sampler()], [[0, 0], [0, np.nan]], [0.0, 0.0], 1)
