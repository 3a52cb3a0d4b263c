"""Steps of the transformers Engine, beside transformers' own."""

import pytest
import torch
from rows import CAUSAL_MODEL
from transformers import AutoModelForCausalLM

import logitkit as lk


@pytest.mark.parametrize("name", ["openai-community/gpt2", CAUSAL_MODEL])
def test_greedy_steps(race, name):
    """The goal is to be no slower than `model.generate`."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    engine, prompt, steps = lk.load(model, tokenizer=name), [504], 8
    inputs = {"input_ids": torch.tensor([prompt]), "attention_mask": torch.ones(1, 1).long()}

    def ours():
        return lk.generate(engine, prompt, temperature=0, max_tokens=steps, min_tokens=steps)

    def stock():
        return model.generate(**inputs, do_sample=False, max_new_tokens=steps, min_new_tokens=steps)

    race({"logitkit": ours, "transformers": stock}, goals={"transformers": 1})
