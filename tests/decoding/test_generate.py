"""Generation with the real model."""

import numpy as np
import pytest

import logitkit as lk

QUESTION = [{"role": "user", "content": "What is the capital of France? Answer in one word."}]
COUNTING = "1, 2, 3, 4,"
NO_END = {"logit_bias": dict.fromkeys([0, 2, 4], -np.inf)}


def test_answers_a_chat(engine):
    result = lk.generate(engine, QUESTION, temperature=0, max_tokens=60)
    assert "Paris" in result.text
    assert (result.finish_reason, result.tokens[-1]) == ("end", 2)
    assert result.prompt_tokens == engine.tokenize_chat(QUESTION)
    assert min(result.timings.prompt, result.timings.decode, result.timings.sampling) > 0
    assert result.tokens_per_second > 0


def test_continues_a_text_or_its_tokens(engine):
    for prompt in (COUNTING, engine.tokenize(COUNTING), np.array(engine.tokenize(COUNTING))):
        assert lk.generate(engine, prompt, temperature=0, max_tokens=6).text == " 5, 6,"


def test_stop_string_across_tokens(engine):
    result = lk.generate(engine, COUNTING, temperature=0, stop=["never", "6, 7"], max_tokens=20)
    assert (result.text, result.finish_reason, len(result.tokens)) == (" 5, ", "stop", 8)


def test_stop_at_a_control_token(engine):
    result = lk.generate(engine, "Hi", stop="<|im_start|>", logit_bias={1: 100}, max_tokens=3)
    assert (result.text, result.tokens, result.finish_reason) == ("", [1], "stop")
    with pytest.raises(ValueError, match="cannot match"):
        lk.stream(engine, "Hi", stop="<|im_start|>user")


def test_characters_split_across_tokens(engine):
    assert len(engine.tokenize("🦙")) > 1
    stream = lk.stream(engine, "🦙" * 8, temperature=0, max_tokens=3 * len(engine.tokenize("🦙")))
    assert list(stream) == ["🦙"] * 3


def test_a_seed_repeats_whatever_ran_before(engine, smol_gguf):
    def run(on, seed=None):
        return lk.generate(on, "Once upon a time", seed=seed, max_tokens=24, **NO_END)

    cold = run(lk.load(smol_gguf, n_ctx=1024))
    assert run(engine).tokens != cold.tokens
    lk.generate(engine, "Once upon a hill", max_tokens=2)
    engine.feed([lk.Feed(3, range(300), 0)])
    assert run(engine, cold.seed) == cold
    assert engine.tokens(3) == []
    assert run(engine, cold.seed) == cold


def test_one_seed_gives_similar_prompts_different_words(engine):
    def distinct(seed_of, **settings):
        prompts = [f"Story {number}: Once upon a time there was a" for number in range(10, 34)]
        results = [
            lk.generate(engine, prompt, seed=seed_of(i), max_tokens=3, **settings)
            for i, prompt in enumerate(prompts)
        ]
        return len({result.text for result in results})

    own_seeds = distinct(lambda i: i)
    assert distinct(lambda i: 7, shared_noise=True) < own_seeds - 4 <= distinct(lambda i: 7)


def test_full_context(smol_gguf):
    result = lk.generate(lk.load(smol_gguf, n_ctx=16), COUNTING, temperature=0)
    assert (result.finish_reason, len(result.prompt_tokens + result.tokens)) == ("context", 16)


def test_ctrl_c_keeps_the_text_and_the_engine(engine, ctrl_c_in_decode):
    ctrl_c_in_decode(7)
    with pytest.raises(KeyboardInterrupt) as caught:
        lk.generate(engine, COUNTING, seed=1, **NO_END)
    cut = caught.value.generation
    again = lk.generate(engine, COUNTING, seed=1, max_tokens=6, **NO_END)
    assert (cut.text, cut.tokens, cut.finish_reason) == (again.text, again.tokens, "interrupted")


def test_a_paused_stream_notices_another_user(engine):
    paused = lk.stream(engine, COUNTING, temperature=0)
    assert next(paused) == " "
    lk.generate(engine, "9, 8, 7, 6,", max_tokens=1)
    with pytest.raises(RuntimeError, match="paused"):
        next(paused)
    assert paused.generation.text == " "
