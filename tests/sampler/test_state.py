"""Saved samplers resume exactly, in this release and in later ones."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, strategies as st
from support import strategies
from support.stages import ALL_STAGES, histories, logit_rows, settings_with
from support.strategies import seeded

import logitkit as lk

# Written by the release that introduced each version. Never change them.
STORED = sorted(Path(__file__).parent.glob("stored_states_v*.json"))


def stored_row(step):
    return ((np.arange(200) * 7919 + step // 9 * 31) % 1009 / 64 - 8).astype(np.float32)


def through_json(sampler):
    return json.loads(json.dumps(sampler.state(), allow_nan=False))


@strategies.settings(seeded, max_examples=seeded.max_examples // 3)
@given(logit_rows(), st.sampled_from(list(ALL_STAGES)).flatmap(settings_with), histories, st.data())
def test_resuming(logits, settings, prompt, data):
    settings |= data.draw(strategies.adjustments(len(logits)))
    sampler = lk.Sampler(data.draw(st.none() | st.integers(0, 2**64 - 1)), **settings)
    sampler.reset(prompt)
    for _ in range(5):
        sampler.sample(logits, errors="mark")
    twins = [lk.Sampler.from_state(through_json(sampler)), pickle.loads(pickle.dumps(sampler))]
    for each in sampler, *twins:
        each.rewind(min(2, len(each.tokens)))
        for _ in range(5):
            each.sample(logits, errors="mark")
    assert [twin.state() for twin in twins] == [sampler.state()] * 2


@pytest.mark.parametrize("case", [case for path in STORED for case in json.loads(path.read_text())])
def test_stored_states(case):
    sampler = lk.Sampler.from_state(case["state"])
    drawn = len(sampler.tokens)
    assert [sampler.sample(stored_row(drawn + step)) for step in range(20)] == case["next"]
    sampler.rewind(20 + drawn)
    assert [sampler.sample(stored_row(step)) for step in range(drawn)] == case["state"]["tokens"]


def test_the_current_version_is_stored():
    assert STORED[-1].name == f"stored_states_v{lk.Sampler().state()['version']}.json"


def test_processors_must_be_given_again():
    state = lk.Sampler(processors=[max]).state()
    with pytest.raises(ValueError, match="saved with 1 processors, got 0"):
        lk.Sampler.from_state(state)
    assert lk.Sampler.from_state(state, [max]).state() == state


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 99}, "version 99"),
        ({"seed": 1.5}, "damaged"),
        ({"settings": None}, "damaged"),
        ({"controls": [1.0, 2.0]}, "damaged: its controls do not match"),
        ({"controls": [float("nan")]}, "control must be finite"),
        ({"controls": [None]}, "damaged: its controls do not match"),
        ({"controls": {"mu": 1.0}}, "damaged: controls cannot be"),
        ({"seeded": "false"}, "damaged: seeded cannot be"),
        ({"prompt": {}}, "damaged: prompt cannot be"),
        ({"tokens": [-3]}, "token must be in"),
        ({"extra": 1}, "damaged"),
    ],
)
def test_damaged_states(change, message):
    sampler = lk.Sampler(mirostat=2)
    sampler.sample([0.0])
    with pytest.raises(ValueError, match=message):
        lk.Sampler.from_state(sampler.state() | change)
