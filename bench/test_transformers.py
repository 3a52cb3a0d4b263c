"""An attached transformers model against the stock one.

`share` times a step from the model's output to the tokens: the stock copy, its processors and its
pick, on recorded logits. `tokens` times a whole `generate`; its name has the batch and the total.
"""

import copy
import functools

import pytest
import torch
from rows import CAUSAL_MODEL, model_logits
from transformers import AutoModelForCausalLM, GenerationMixin

import logitkit as lk

MODELS = {"gpt2": "openai-community/gpt2", "smol": CAUSAL_MODEL}
SETTINGS = {"default": {}, "top_p": {"top_k": 0, "top_p": 0.95}}
GOALS = {"default": 10, "top_p": 20}


@pytest.fixture(scope="module", params=MODELS)
def models(request):
    stock = AutoModelForCausalLM.from_pretrained(MODELS[request.param], dtype=torch.float32)
    return {"logitkit": lk.attach(copy.copy(stock)), "stock": stock}


def generate(model, batch, tokens, settings):
    ids = torch.arange(1000, 1000 + batch)[:, None]
    given = {"max_new_tokens": tokens, "eos_token_id": None, **SETTINGS[settings]}
    return model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=True, **given)


def step_of(model, logits, settings):
    """The lines of the stock loop, with the arguments that `generate` would give it."""

    def loop(_model, input_ids, logits_processor, stopping_criteria, generation_config, **_):
        def step():
            copied = logits[:, -1].to(copy=True, dtype=torch.float32, device=input_ids.device)
            scores = logits_processor(input_ids, copied)
            if generation_config.do_sample:
                return torch.multinomial(scores.softmax(dim=-1), num_samples=1).squeeze(1)
            return torch.argmax(scores, dim=-1)

        return step

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(GenerationMixin, "_sample", loop)
        return generate(model, len(logits), 1, settings)


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("batch", [1, 32])
def test_share(race, benchmark, models, batch, settings):
    rows = torch.from_numpy(model_logits(models["stock"].name_or_path))
    logits = torch.empty(batch, 1, rows.shape[1])
    inputs = rows[:, None, None] if batch == 1 else [rows[:batch, None]]
    refreshes = [functools.partial(logits.copy_, each) for each in inputs]
    race(
        {name: step_of(model, logits, settings) for name, model in models.items()},
        refreshes[: 1 if benchmark.disabled else None],
        {"stock": GOALS[settings]},
    )


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize(("batch", "total"), [(1, 6), (32, 32)])
def test_tokens(race, benchmark, models, settings, batch, total):
    if benchmark.disabled:
        batch = total = min(batch, 2)
    race(
        {
            name: functools.partial(generate, model, batch, total // batch, settings)
            for name, model in models.items()
        }
    )
