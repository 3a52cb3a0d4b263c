"""`attach` and `for_transformers` on a device, against the stock model and the CPU's Sampler."""

import pytest
import torch
from gpu.engines import model_on, spoil

import logitkit as lk

PAD = 0
PROMPTS = [[5, 6], [7, 8, 9, 7]]
OUTPUTS = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}


@pytest.fixture
def model(device):
    return model_on(device, pad_token_id=PAD, eos_token_id=None)


def generate(model, **given):
    ids = torch.tensor([[PAD] * (4 - len(each)) + each for each in PROMPTS], device=model.device)
    return model.generate(ids, attention_mask=(ids != PAD).long(), **{"max_new_tokens": 6} | given)


def assert_drawn_as_on_the_cpu(output, steps, seeds, **settings):
    for row, (prompt, seed) in enumerate(zip(PROMPTS, seeds, strict=True)):
        sampler = lk.Sampler(seed, **settings)
        sampler.reset(prompt)
        drawn = [sampler.sample(logits[row].cpu().numpy()) for logits in steps]
        assert output.sequences[row, 4:].tolist() == drawn


def test_greedy_is_the_hosts(model):
    stock = generate(model, repetition_penalty=1.3)
    assert torch.equal(generate(lk.attach(model), repetition_penalty=1.3), stock)


def test_draws_are_the_cpus(model):
    cuts, own = {"temperature": 0.8, "top_k": 30, "top_p": 0.9}, {"frequency_penalty": 2.0}
    output = generate(lk.attach(model, **own), do_sample=True, seed=[3, 4], **cuts, **OUTPUTS)
    assert_drawn_as_on_the_cpu(output, output.logits, [3, 4], **cuts, **own)


@pytest.mark.parametrize(
    "cuts",
    [
        {"top_p": 0.8, "min_p": 0.1},
        {"top_p": 0.9, "typical_p": 0.5},
        {"epsilon_cutoff": 0.03},
        {"eta_cutoff": 0.5},
        {"top_h": 0.5, "top_p": 0.8},
    ],
    ids=lambda cuts: "+".join(cuts),
)
def test_each_cut_is_transformers_own(model, cuts):
    given = {"do_sample": True, "temperature": 0.7, "max_new_tokens": 2, **cuts, **OUTPUTS}
    stock = generate(model, **given)
    output = generate(lk.attach(model), seed=[3, 4], **given)
    torch.testing.assert_close(output.scores[0], stock.scores[0])
    assert_drawn_as_on_the_cpu(output, output.scores, [3, 4])


def test_stages_that_transformers_lacks(model):
    own = {
        "xtc_probability": 0.5,
        "presence_penalty": 1.0,
        "dry_multiplier": 1.0,
        "dry_breakers": [],
    }
    output = generate(
        lk.attach(model, **own), do_sample=True, typical_p=0.5, top_k=0, seed=[3, 4], **OUTPUTS
    )
    assert_drawn_as_on_the_cpu(output, output.logits, [3, 4], typical_p=0.5, **own)


def test_a_bad_row_raises_unless_it_has_finished(model):
    whole = generate(lk.attach(model))
    passes = spoil(model, after=2, rows=1)
    with pytest.raises(lk.LogitsError, match="row 1"):
        generate(model)
    passes.clear()
    ended = generate(model, eos_token_id=int(whole[1, 4]))
    assert ended[0].tolist() == whole[0].tolist()
    assert ended[1, 5:].tolist() == [PAD] * 5


def test_a_plain_processor(model):
    settings = {"temperature": 0.8, "min_p": 0.05, "repetition_penalty": 1.4}
    processor = lk.for_transformers([3, 4], pad_token_id=PAD, **settings)
    output = generate(model, logits_processor=[processor], **OUTPUTS)
    assert_drawn_as_on_the_cpu(output, output.logits, [3, 4], **settings)
