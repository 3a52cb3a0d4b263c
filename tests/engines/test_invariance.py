"""Invariant engines, and drafts on real models."""

from contextlib import closing

import numpy as np
import pytest
import torch
from decoding.hash_engine import HashEngine
from support.tiny_gguf import write_mamba

import logitkit as lk
from logitkit.engines.invariance import find_variation

PROMPT = "Red fish, blue fish, old fish, new fish. Red fish, blue fish, red"


@pytest.fixture(scope="module")
def invariant(smol_gguf):
    with closing(lk.load(smol_gguf, n_ctx=512, invariant=True)) as loaded:
        assert loaded.invariant
        assert loaded.tokens(0) == []
        yield loaded


@pytest.mark.parametrize(
    "settings",
    [{"seed": 1}, {"seed": 2, "grammar": 'root ::= (" fish," | " red" | " blue")+', "top_k": 9}],
    ids=["free", "grammar"],
)
def test_drafts_and_a_reused_prompt_change_no_logprob(invariant, engine, settings):
    options = settings | {"max_tokens": 16, "logprobs": 2, "temperature": 0.7}
    plain = lk.generate(invariant, PROMPT, **options)
    accepted = rejections = 0
    for draft in ("lookup", engine):
        found = lk.generate(
            invariant, PROMPT, draft=draft, draft_length=3, reuse_prompt=True, **options
        )
        assert (found, found.logprobs) == (plain, plain.logprobs)
        assert found.drafting.identical
        accepted += found.drafting.accepted
        rejections += found.drafting.rejections
    assert accepted
    assert rejections


def test_default_settings_vary_and_promise_nothing(engine):
    assert not engine.invariant
    assert "its logits differ" in find_variation(engine)
    assert not lk.generate(engine, PROMPT, draft="lookup", max_tokens=1).drafting.identical


def test_a_failed_measurement_says_why(checkpoint):
    with pytest.warns(RuntimeWarning, match="not invariant: its logits differ by"):
        loaded = lk.load(checkpoint, engine="transformers", invariant=True)
    assert not loaded.invariant
    options = {"temperature": 0, "seed": 1, "max_tokens": 8}
    found = lk.generate(loaded, PROMPT, draft="lookup", draft_length=3, **options)
    assert found == lk.generate(loaded, PROMPT, **options)
    assert found.drafting.proposed


@pytest.mark.filterwarnings("ignore:.*not invariant")
def test_heads_too_small_for_a_quantised_cache(tiny_gguf):
    with pytest.raises(ValueError, match="cannot make a context"):
        lk.load(tiny_gguf, invariant=True, kv_type="q8_0")
    assert len(lk.generate(lk.load(tiny_gguf, invariant=True), "hi", max_tokens=1).tokens) == 1


def test_a_recurrent_model_replays_after_a_miss(tmp_path, tiny_gguf):
    mamba, options = lk.load(write_mamba(tmp_path / "m.gguf")), {"max_tokens": 12, "seed": 1}
    found = lk.generate(mamba, "hi", draft=lk.load(tiny_gguf), draft_length=3, **options)
    assert found == lk.generate(mamba, "hi", **options)
    assert found.drafting.rejections


class Varying(HashEngine):
    """One logit moves by a bit whenever `varies(held, fed)`."""

    def __init__(self, varies, **limits):
        super().__init__(**{"context_length": 512, "max_outputs": 512} | limits)
        self.varies = varies

    def feed(self, feeds):
        varies = self.varies(len(self.cache[0]), len(feeds[0].tokens))
        rows = super().feed(feeds).buffers[0].copy()
        if varies:
            rows[-1, 3] = np.nextafter(rows[-1, 3], np.float32(99))
        return lk.Rows(rows)


@pytest.mark.parametrize(
    ("varies", "way"),
    [
        (lambda held, fed: fed == 13, "a batch of 13"),
        (lambda held, fed: fed > 64, "a prompt of"),
        (lambda held, fed: held > 256 and fed == 8, "a batch of 8 after"),
    ],
)
def test_one_changed_bit_is_found(varies, way):
    assert way in find_variation(Varying(varies))


def test_a_gap_between_bfloat16_logits_is_told_as_a_value():
    class Brief(HashEngine):
        def feed(self, feeds):
            rows = torch.ones(super().feed(feeds).buffers[0].shape, dtype=torch.bfloat16)
            return lk.Rows(rows * (0.5 if len(rows) > 1 else 1))

    assert "differ by 0.5 " in find_variation(Brief(context_length=512, max_outputs=512))


@pytest.mark.parametrize(
    "limits", [{}, {"context_length": 2}, {"max_outputs": 1}, {"recurrent": True}], ids=str
)
def test_any_limits_can_be_measured(limits):
    assert find_variation(Varying(lambda held, fed: False, **limits)) is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"flash_attn": False}, "need flash_attn"),
        ({"kv_type": "f16"}, "q8_0 or bf16"),
        ({"invariant": 1}, "True or False"),
    ],
)
def test_contradictions_raise_before_the_model_is_read(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        lk.load("./absent.gguf", **{"invariant": True} | options)
