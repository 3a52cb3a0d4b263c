"""The Sampler's settings and grammars through `generate`."""

import ctypes
import json

import llama_cpp
import numpy as np
import pytest
from decoding.table_engine import TableEngine
from llama_cpp.llama_grammar import JSON_GBNF
from support.tiny_vocabulary import IDS

import logitkit as lk
from logitkit.decoding.sampling import make_sampler, settings_in_tokens

pytestmark = pytest.mark.model

LOOP = "a b c a b c a b c a b"
QUESTION = [{"role": "user", "content": "What is the capital of France? Answer in one word."}]


def letters(row, end_tokens=()):
    return TableEngine([b"a", b"b", b"c", b"d"][: len(row)], [row], end_tokens)


def test_min_tokens_holds_back_every_end_token():
    engine = letters([0, 1, 2, 5], end_tokens={2, 3})
    result = lk.generate(engine, [0], temperature=0, min_tokens=1)
    assert (result.tokens, result.finish_reason) == ([1, 3], "end")
    result = lk.generate(engine, [0], temperature=0, min_tokens=1, end_tokens=[1])
    assert result.tokens == [0, 3]
    assert lk.generate(letters([0, 1]), [0], temperature=0, end_tokens=[1]).finish_reason == "end"


def test_min_tokens_holds_back_a_control_token_that_stops(engine):
    result = lk.generate(engine, "Hi", stop="<|im_start|>", logit_bias={1: 100}, min_tokens=2)
    assert result.tokens.index(1) == 2


@pytest.mark.parametrize("name", ["repetition_penalty", "frequency_penalty", "presence_penalty"])
def test_a_penalty_takes_effect(name):
    def first(**settings):
        return lk.generate(letters([2, 1.9]), [0], temperature=0, **{name: 5}, **settings).tokens[0]

    assert (first(), first(penalize_prompt=False)) == (1, 0)


def test_processors_see_the_history_and_their_errors_keep_the_text():
    def third_fails(tokens, scores):
        scores[len(tokens) % 2] = 100 / (3 - len(tokens))

    with pytest.raises(ZeroDivisionError) as caught:
        lk.generate(letters([0, 0]), [0], processors=[third_fails])
    assert caught.value.generation.text == "ba"


def test_logprobs_for_each_token():
    engine = TableEngine([b"a", b"b", b"c"], np.log([[0.2, 0.7, 0.1], [0.5, 0.1, 0.4]]))
    arguments = {"temperature": 0, "max_tokens": 2, "logit_bias": {0: -9}}
    first, second = lk.generate(engine, [0], logprobs=2, **arguments).logprobs
    assert (first.token, first.rank, list(first.top_ids)) == (1, 1, [1, 0])
    assert (second.token, second.rank, list(second.top_ids)) == (2, 2, [0, 2])
    assert np.exp([first.logprob, second.logprob]) == pytest.approx([0.7, 0.4])
    assert lk.generate(engine, [0], **arguments).logprobs == []


def test_banned_strings(engine):
    def answer(prompt, **settings):
        return lk.generate(engine, prompt, temperature=0, max_tokens=10, **settings).text

    for prompt in (QUESTION, "Rome is in Italy, and the Louvre is in"):
        assert "Paris" in answer(prompt)
        assert "Paris" not in answer(prompt, banned_sequences="Paris")
    mixed = settings_in_tokens(engine, {"banned_sequences": [[5, 6], "<|im_end|>"]})
    assert mixed["banned_sequences"][:2] == [[5, 6], [2]]


def test_sentencepiece_adds_no_space_to_a_banned_string(tiny_gguf):
    banned = settings_in_tokens(lk.load(tiny_gguf), {"banned_sequences": ["hi"]})
    assert banned["banned_sequences"] == [[IDS["h"], IDS["i"]], [IDS["▁hi"]]]


@pytest.mark.parametrize("breakers", [None, [], ["b"], ["a b", "ts: x"]])
def test_dry_breakers_are_llama_cpps(engine, breakers):
    words = [text.encode() for text in (["\n", ":", '"', "*"] if breakers is None else breakers)]
    vocab = engine._parts.vocabulary.pointer
    array = (ctypes.c_char_p * len(words))(*words)
    theirs = llama_cpp.llama_sampler_init_dry(vocab, 1.0, 2.0, 1, 64, array, len(words))
    settings = {
        "dry_multiplier": 1,
        "dry_base": 2,
        "dry_allowed_length": 1,
        "dry_breakers": breakers,
    }
    seen = []
    ours = make_sampler(
        engine, 0, settings | {"processors": [lambda _, row: seen.append(row.copy())]}
    )
    history = engine.tokenize('x a b c cats: x y "z".\n' * 3)
    for end, token in enumerate(history, 1):
        llama_cpp.llama_sampler_accept(theirs, token)
        ids = sorted(set(history))
        data = (llama_cpp.llama_token_data * len(ids))(*[(each, 0, 0) for each in ids])
        candidates = llama_cpp.llama_token_data_array(data, len(ids), -1, False)
        llama_cpp.llama_sampler_apply(theirs, ctypes.byref(candidates))
        ours.reset(history[:end])
        ours.sample(np.zeros(engine.vocab_size, np.float32))
        assert seen[-1][ids] == pytest.approx([each.logit for each in data], rel=1e-5)
    llama_cpp.llama_sampler_free(theirs)
    assert min(row.min() for row in seen) <= -2


def test_dry_ends_a_loop(engine):
    def continuation(**settings):
        return lk.generate(engine, LOOP, temperature=0, max_tokens=3, **settings).text

    assert continuation() == " c a b" != continuation(dry_multiplier=5)


def test_a_json_schema(engine):
    schema = {
        "properties": {"city": {"enum": ["Paris", "Rome"]}, "big": {"type": "boolean"}},
        "required": ["city", "big"],
    }
    for seed in range(3):
        result = lk.generate(engine, QUESTION, json_schema=schema, seed=seed, temperature=2)
        assert (list(json.loads(result.text)), result.finish_reason) == (["city", "big"], "end")


def test_a_grammar(engine):
    assert "".join(lk.stream(engine, QUESTION, grammar='root ::= "🦙" [é]{2}')) == "🦙éé"
    with pytest.raises(ValueError, match="invalid grammar"):
        lk.stream(engine, QUESTION, grammar="root ::= (")
    with pytest.raises(lk.LogitsError) as caught:
        lk.generate(engine, QUESTION, grammar='root ::= "a"', min_tokens=2)
    assert caught.value.generation.text == "a"


CUTS = [
    {"temperature": 0},
    {},
    {"temperature": 3},
    {"top_k": 40, "top_p": 0.95, "min_p": 0.05, "temperature": 0.8, "preset": "llama.cpp"},
    {"top_k": 3, "temperature": 5},
    {"top_p": 0.9, "temperature": 1.5},
    {"min_p": 0.01, "temperature": 2, "repetition_penalty": 1.5, "dry_multiplier": 1},
    {"typical_p": 0.8, "top_k": 100},
    {"top_n_sigma": 1},
    {"top_k": 20, "xtc_probability": 0.5, "dynatemp_range": 0.5},
    {"min_p": 0.1, "min_keep": 4, "temperature": 3},
    {"mirostat": 1},
    {"mirostat": 2},
    {"adaptive_target": 0.2, "min_p": 0.02},
]


@pytest.fixture(scope="module")
def document(shared_engine):
    """The real rows along a JSON text that the model did not expect."""
    prompt = shared_engine.tokenize_chat(QUESTION)
    tokens = shared_engine.tokenize('{"city": "Paris", "n": [2.1, null]}')
    shared_engine.truncate(0, 0)
    rows = shared_engine.feed([lk.Feed(0, prompt + tokens, len(tokens) + 1)]).buffers[0].copy()
    return prompt, tokens, rows


def test_every_token_is_that_of_masking_first(engine, document):
    prompt, tokens, rows = document
    grammar = engine.grammar(JSON_GBNF)
    samplers = [make_sampler(engine, seed, cuts) for cuts in CUTS for seed in range(3)]
    for sampler in samplers:
        sampler.reset(prompt)
    for row, token in zip(rows, [*tokens, 2], strict=True):
        mask = grammar.allowed(None)

        def allowed(ids, mask=mask):
            return mask if ids is None else grammar.allowed(ids)

        for sampler in samplers:
            masked = sampler.copy().sample(row, mask=mask)
            assert sampler.copy().sample(row, allowed=allowed) == masked
            sampler.accept(token)
        grammar.accept(token)


@pytest.mark.parametrize("cuts", [CUTS[2], CUTS[3], CUTS[5], CUTS[12]], ids=str)
def test_a_whole_text_is_that_of_masking_first(engine, cuts):
    result = lk.generate(engine, "A cat:", grammar=JSON_GBNF, seed=5, max_tokens=12, **cuts)
    sampler, grammar = make_sampler(engine, 5, cuts), engine.grammar(JSON_GBNF)
    sampler.reset(fed := result.prompt_tokens)
    engine.truncate(0, 0)
    for token in result.tokens:
        assert (
            sampler.sample(engine.feed([lk.Feed(0, fed)])[0], mask=grammar.allowed(None)) == token
        )
        grammar.accept(token)
        fed = [token]
