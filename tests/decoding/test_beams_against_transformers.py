"""The same sequences and scores as `model.generate(num_beams=...)`, in float32."""

import functools
from contextlib import closing
from unittest import mock

import pytest
import torch
import transformers

import logitkit as lk

pytestmark = pytest.mark.model

QUESTIONS = [
    "Name a colour.",
    "What is the capital of France?",
    "Say hello.",
    "Is ice cold?",
    "Give one word for big.",
    "Who wrote Hamlet?",
    "What is two plus two?",
    "Name a fruit.",
    "Say goodbye in Spanish.",
    "Which is larger, a cat or a whale?",
]
TEXTS = [
    "The old lighthouse",
    "def add(a, b):",
    "Once upon a time",
    "la la la la",
    "To make bread, you",
    "The three largest cities are",
    "Dear Sir,",
    "one, two, three,",
    "She opened the door and",
    "In short,",
]
PROMPTS = [[{"role": "user", "content": question}] for question in QUESTIONS] + TEXTS
SETTINGS = [
    (2, {}),
    (4, {"length_penalty": 0.0, "early_stopping": True}),
    (3, {"length_penalty": 2.0, "early_stopping": "never"}),
    (5, {"repetition_penalty": 1.3}),
    (4, {"no_repeat_ngram_size": 2, "length_penalty": 1.5}),
    (3, {"repetition_penalty": 1.1, "no_repeat_ngram_size": 3, "min_tokens": 6}),
    (6, {"length_penalty": 0.6}),
]
MAX_TOKENS = 11


@pytest.fixture(scope="module")
def model(smol_repo):
    return transformers.AutoModelForCausalLM.from_pretrained(smol_repo, dtype=torch.float32)


@pytest.fixture(scope="module")
def f32_gguf(smol_repo):
    with closing(lk.load(smol_repo, weight_type="f32", kv_type="f32", n_ctx=256)) as engine:
        yield engine


def exact_log_softmax(logits, dim):
    """torch's float32 sum is off by 1e-5 a token, by an amount that depends on the CPU."""
    return logits.double().log_softmax(dim).to(logits.dtype)


@functools.cache
@mock.patch("torch.nn.functional.log_softmax", exact_log_softmax)
def stock_beams(model, prompt, case):
    beams, settings = SETTINGS[case % len(SETTINGS)]
    settings = {name.replace("min_tokens", "min_new_tokens"): v for name, v in settings.items()}
    output = model.generate(
        torch.tensor([prompt]),
        attention_mask=torch.ones(1, len(prompt), dtype=torch.long),
        do_sample=False,
        num_beams=beams,
        num_return_sequences=beams,
        max_new_tokens=MAX_TOKENS,
        return_dict_in_generate=True,
        output_scores=True,
        **settings,
    )
    lengths = (output.beam_indices >= 0).sum(1)
    texts = [
        row[len(prompt) :][:n].tolist() for row, n in zip(output.sequences, lengths, strict=True)
    ]
    return texts, output.sequences_scores.tolist()


@pytest.mark.parametrize("fixture", ["transformers_engine", "f32_gguf"])
@pytest.mark.parametrize("case", range(len(PROMPTS)))
def test_against_generate(request, model, fixture, case):
    engine, prompt = request.getfixturevalue(fixture), PROMPTS[case]
    prompt = engine.tokenize(prompt) if isinstance(prompt, str) else engine.tokenize_chat(prompt)
    beams, settings = SETTINGS[case % len(SETTINGS)]
    found = lk.beam_search(engine, prompt, beams, max_tokens=MAX_TOKENS, **settings)
    texts, scores = stock_beams(model, tuple(prompt), case)
    assert [each.tokens for each in found] == texts
    assert [each.score for each in found] == pytest.approx(scores, abs=1e-4)
