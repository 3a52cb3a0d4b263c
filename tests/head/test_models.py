"""Heads of transformers models, against the models' own logits."""

import threading

import numpy as np
import pytest
import torch
from support.tiny_transformers import make_model, make_tokenizer
from transformers import AutoModelForCausalLM

import logitkit as lk
from logitkit.engines.transformers.engine import TransformersEngine

pytestmark = pytest.mark.model

TEXT = "The harbour was quiet that morning, and the ferry left late because of fog. " * 3
IDS = torch.arange(20, 260, 10).view(2, 12)
KINDS = {
    "llama": {},
    "gemma2": {"head_dim": 8, "final_logit_softcapping": 3.0},
    "gemma3_text": {"head_dim": 8},
    "cohere": {"logit_scale": 0.3},
    "granite": {"logits_scaling": 6.0},
    "phi": {},
    "gpt2": {},
    "olmo": {},
    "opt": {"word_embed_proj_dim": 32, "ffn_dim": 32},
}


def trained(kind, **config):
    """New norms and biases are ones and zeros, which would hide their loss."""
    model = make_model(kind, **KINDS.get(kind, {}) | config).eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.3 * torch.randn_like(weight) * (weight.ndim == 1)
    return model


def run(model, ids=IDS):
    with torch.no_grad():
        output = model(ids, output_hidden_states=True)
    return output.hidden_states[-1], output.logits


def score_by_logits(engine, *arguments, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TransformersEngine, "output_head", lambda _: None)
        return lk.score(engine, *arguments, **options)


def score_by_head(engine, *arguments, **options):
    run = TransformersEngine.feed

    def feed(engine, feeds):
        assert not any(each.outputs for each in feeds)
        return run(engine, feeds)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TransformersEngine, "feed", feed)
        return lk.score(engine, *arguments, **options)


def assert_same_scores(one, other):
    np.testing.assert_allclose(one.nll, other.nll, atol=1e-4)
    np.testing.assert_allclose(one.top_logprobs, other.top_logprobs, atol=1e-4)
    np.testing.assert_array_equal(one.top_ids, other.top_ids)
    np.testing.assert_array_equal(one.ranks, other.ranks)


def test_smollm2(smol_repo, transformers_engine):
    model = AutoModelForCausalLM.from_pretrained(smol_repo, dtype=torch.float32)
    ids = torch.tensor(transformers_engine.tokenize(TEXT))
    raw = []
    with model.model.norm.register_forward_pre_hook(lambda _, inputs: raw.append(inputs[0])):
        normal, logits = run(model, ids[None])
    arrays = (model.lm_head.weight, model.model.norm.weight, model.config.rms_norm_eps)
    for head in (lk.Head(model), lk.Head(*arrays)):
        for hidden, normalized in ((raw[0], False), (normal, True)):
            found = head.logits(hidden, normalized=normalized)
            torch.testing.assert_close(found, logits, atol=1e-4, rtol=0)
            assert torch.equal(head.argmax(hidden, normalized=normalized), logits.argmax(-1))
            loss = head.nll(hidden[0, :-1], ids[1:], normalized=normalized)
            torch.testing.assert_close(loss, lk.nll(logits[0, :-1], ids[1:]), atol=1e-4, rtol=0)


def test_score_on_smollm2_needs_no_rows(transformers_engine):
    expected = score_by_logits(transformers_engine, TEXT * 4, top=3)
    assert_same_scores(score_by_head(transformers_engine, TEXT * 4, top=3), expected)


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_norm_scale_bias_and_softcap(kind):
    model, raw = trained(kind), []
    last_norm = [each for each in model.modules() if "Norm" in type(each).__name__][-1]
    if kind == "opt":
        last_norm = model.model.decoder.final_layer_norm
    with last_norm.register_forward_pre_hook(lambda _, inputs: raw.append(inputs[0])):
        normal, logits = run(model)
    head = lk.Head(model)
    torch.testing.assert_close(head.logits(raw[0]).view(logits.shape), logits)
    torch.testing.assert_close(head.logits(normal, normalized=True), logits)


@pytest.mark.parametrize("kind", KINDS)
def test_score_uses_the_head(kind, small_tiles):
    engine = lk.load(trained(kind), tokenizer=make_tokenizer(), n_batch=16)
    options = {"context": [5, 6, 7], "top": 4, "window": 20}
    tokens = IDS.flatten().tolist()
    assert_same_scores(
        score_by_head(engine, tokens, **options), score_by_logits(engine, tokens, **options)
    )


def test_gemma_norm_from_arrays():
    model, raw = trained("gemma2"), []
    with model.model.norm.register_forward_pre_hook(lambda _, inputs: raw.append(inputs[0])):
        _, logits = run(model)
    head = lk.Head(model.lm_head.weight, model.model.norm.weight, norm_offset=1, softcap=3)
    torch.testing.assert_close(head.logits(raw[0]), logits)


def test_a_softcap_that_small_logits_hide_is_found_in_bfloat16():
    model = trained("gemma2", final_logit_softcapping=30.0, initializer_range=1e-3).bfloat16()
    assert lk.Head(model).softcap == 30


def test_a_model_with_no_final_norm_takes_only_final_states():
    model = trained("opt", word_embed_proj_dim=16)
    head, (normal, logits) = lk.Head(model), run(model)
    torch.testing.assert_close(head.logits(normal, normalized=True), logits)
    with pytest.raises(ValueError, match=r"no norm.*normalized=True"):
        head.argmax(normal)


def ban_a_token(model):
    class Banning(type(model)):
        def forward(self, input_ids, **options):
            output = super().forward(input_ids, **options)
            output.logits[..., 200] = torch.finfo(torch.float32).min
            return output

    model.__class__ = Banning


def adapt(model):
    class Adapted(torch.nn.Linear):
        def forward(self, states):
            return super().forward(states) + states[..., :1] * torch.arange(320) / 100

    model.lm_head.__class__ = Adapted


def hook(model):
    model.lm_head.register_forward_hook(lambda _layer, _inputs, logits: logits.flip(-1))


@pytest.mark.parametrize(
    ("change", "cause"), [(ban_a_token, "does more"), (adapt, "no plain"), (hook, "hooks")]
)
def test_another_head_is_refused_and_scored_by_its_logits(change, cause):
    model = trained("llama")
    engine = lk.load(model, tokenizer=make_tokenizer())
    if change is not ban_a_token:
        assert engine.output_head() is not None
    change(model)
    with pytest.raises(ValueError, match=f"cannot reproduce the head.*{cause}"):
        lk.Head(model)
    expected = lk.nll(run(model)[1][0, :-1], IDS[0, 1:], vocab_size=engine.vocab_size)
    np.testing.assert_allclose(lk.score(engine, IDS[0].tolist()).nll, expected, atol=1e-4)


def test_a_transform_before_the_output_layer_is_refused():
    with pytest.raises(ValueError, match="does not read the last hidden states"):
        lk.Head(make_model("bert", is_decoder=True))


def test_bad_arguments():
    model = trained("llama")
    with pytest.raises(ValueError, match="no output layer"):
        lk.Head(model.model)
    with pytest.raises(ValueError, match="softcap does not apply"):
        lk.Head(model, softcap=30)


def test_the_model_is_left_as_it_was():
    model = make_model()
    lk.score(lk.load(model, tokenizer=make_tokenizer()), IDS[0].tolist())
    assert model.training
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in model.modules())


def test_score_follows_new_weights_and_names_a_bad_position(small_tiles):
    model = trained("llama")
    engine, tokens = lk.load(model, tokenizer=make_tokenizer()), IDS[0].tolist()
    lk.score(engine, tokens)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight * 2)
    assert_same_scores(score_by_head(engine, tokens), score_by_logits(engine, tokens))
    model.lm_head.weight.data[250] = torch.nan
    with pytest.raises(lk.LogitsError, match="row 1: "):
        lk.score(engine, tokens)


def test_another_thread_gets_its_logits_meanwhile():
    model, shapes = trained("llama"), []
    engine = lk.load(model, tokenizer=make_tokenizer())

    def run_another(*_):
        handle.remove()
        thread = threading.Thread(target=lambda: shapes.append(run(model)[1].shape))
        thread.start()
        thread.join()

    handle = model.model.norm.register_forward_pre_hook(run_another)
    assert engine.feed_hidden([lk.Feed(0, [5, 6, 7], 2)]).shape == (2, 32)
    assert shapes == [(2, 12, 320)]
    assert engine.tokens(0) == [5, 6, 7]
