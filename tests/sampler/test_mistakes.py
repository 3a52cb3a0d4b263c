"""Mistakes that would otherwise give a plausible token."""

import numpy as np
import pytest

import logitkit as lk

ROW, IDS = np.zeros(500, np.float32), np.array([100, 200, 300], np.int32)


@pytest.mark.parametrize("name", ["temperature", "temprature", "seed"])
def test_a_sampler_takes_no_assignment(name):
    with pytest.raises(AttributeError):
        setattr(lk.Sampler().copy(), name, 0)


def test_a_subclass_keeps_its_attributes_in_a_copy():
    class Named(lk.Sampler):
        pass

    sampler = Named()
    sampler.name = "first"
    assert sampler.copy().name == "first"


@pytest.mark.parametrize(
    "call",
    [
        lambda: lk.sample(ROW, mask=IDS),
        lambda: lk.nll(ROW[None], [1], mask=IDS[None].astype(np.uint32)),
        lambda: lk.Sampler().sample(ROW, mask=IDS),
        lambda: lk.Sampler(mask=IDS).copy().sample(ROW),
        lambda: lk.Sampler(mask=IDS).filter_logits(ROW),
        lambda: lk.sample_batch([lk.Sampler()], ROW[None], mask=IDS),
        lambda: lk.sample_batch([lk.Sampler(mask=IDS)], ROW[None]),
        lambda: lk.verify(lk.Sampler(mask=IDS), ROW[None], []),
        lambda: lk.Head(np.ones((500, 2), np.float32)).argmax(np.ones(2), mask=IDS),
    ],
)
def test_token_ids_are_not_taken_for_a_bitmask(call):
    with pytest.raises(ValueError, match="3 words cover under half of the 500 tokens"):
        call()


def test_a_bitmask_may_leave_out_padding():
    assert lk.argmax(ROW[:192], mask=IDS) == lk.argmax(ROW, mask=IDS, vocab_size=100) == 2
    assert lk.Sampler(temperature=0, vocab_size=100).sample(ROW, mask=IDS) == 2
    assert lk.Sampler(temperature=0, vocab_size=100, mask=IDS).sample(ROW) == 2


def test_a_saved_sampler_keeps_a_short_bitmask():
    assert lk.Sampler.from_state(lk.Sampler(temperature=0, mask=IDS).state()).sample(ROW) == 2


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("max_new_tokens", "max_tokens"),
        ("max_token", "max_tokens"),
        ("n_predict", "max_tokens"),
        ("min_new_tokens", "min_tokens"),
        ("temp", "temperature"),
        ("repeat_penalty", "repetition_penalty"),
        ("repeat_last_n", "penalty_window"),
        ("bad_words_ids", "banned_sequences"),
        ("temprature", "temperature"),
    ],
)
def test_other_libraries_names_get_ours(theirs, ours):
    with pytest.raises(TypeError, match=f"did you mean {ours}\\?"):
        lk.Sampler(**{theirs: 1})
