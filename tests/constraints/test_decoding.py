"""Constraints in each way to decode."""

import gc
import math
import pickle
import re
import weakref

import numpy as np
import pytest
from support.scripted import END, ScriptedEngine

import logitkit as lk

RECORD = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 4},
        "a long key": {"type": "boolean"},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
    },
    "required": ["name", "a long key", "age"],
    "additionalProperties": False,
}
PENALTY = {"repetition_penalty": 3.0, "frequency_penalty": 1.0}


@pytest.fixture
def scripted():
    return ScriptedEngine()


@pytest.mark.parametrize(
    ("form", "pattern"),
    [
        ({"regex": r" \d{2}/[é-ë]+"}, r" [0-9]{2}/[é-ë]+"),
        ({"choices": ["", "a", "ab", 'a"/\\\n', "🦙", "</s>"]}, r'|a|ab|a"/\\\n|🦙|</s>'),
        ({"lark": '\ufeffstart: "(" start ")" | N\r\n\r\nN: /[0-9]/\r\n'}, r"\(*[0-9]\)*"),
    ],
)
def test_forms(form, pattern):
    engine = ScriptedEngine(bias={b"</s>": 1})
    texts = {lk.generate(engine, "x", seed=seed, **form).parsed for seed in range(80)}
    assert all(re.fullmatch(pattern, text) for text in texts)
    assert len(texts) >= 6


@pytest.mark.parametrize(
    ("form", "error", "message"),
    [
        ({"regex": "("}, ValueError, "invalid regex: .*unclosed"),
        ({"regex": r"[^\s\S]"}, ValueError, "invalid regex"),
        ({"regex": re.compile("a")}, TypeError, "regex must be a str"),
        ({"lark": "start: absent"}, ValueError, "invalid lark: .*absent"),
        ({"choices": []}, ValueError, "choices is empty"),
        ({"choices": "ab"}, TypeError, "list of strings"),
        ({"choices": ["a", 1]}, TypeError, "list of strings"),
        ({"choices": ["a"], "regex": "a"}, ValueError, "not both"),
        ({"regex": "a", "draft": "lookup", "draft_rule": "ratio"}, ValueError, "takes no regex"),
    ],
)
def test_bad_forms(scripted, form, error, message):
    with pytest.raises(error, match=message):
        lk.stream(scripted, "x", **form)


def by_hand(engine, seed, sequence=0, **settings):
    """Every token is drawn from its own row, under the whole mask."""
    sampler, tokens = lk.Sampler(seed, sequence=sequence, **settings), engine.tokenize("x")
    constraint = lk.Constraint(engine, json_schema=RECORD)
    sampler.reset(tokens)
    while tokens[-1] != END:
        engine.truncate(0, 0)
        tokens.append(
            sampler.sample(engine.feed([lk.Feed(0, tokens)])[0], mask=constraint.bitmask())
        )
        constraint.accept(tokens[-1])
    return sampler.tokens


@pytest.mark.parametrize("settings", [{}, PENALTY, {"logprobs": 1}, {"mirostat": 2}], ids=str)
@pytest.mark.parametrize("seed", range(4))
def test_the_same_tokens_alone_batched_and_drafted(scripted, seed, settings):
    options = {"json_schema": RECORD, "seed": seed, **settings}
    wanted = [by_hand(scripted, seed, i, **settings) for i in range(3)]
    assert [each.tokens for each in lk.generate(scripted, "x", n=3, **options)] == wanted
    for draft in (None, "lookup", ScriptedEngine()):
        length = {"draft_length": 3} if draft else {}
        result = lk.generate(scripted, "x", draft=draft, **length, **options)
        assert result.tokens == wanted[0]
        assert len(result.logprobs) == ("logprobs" in settings) * len(result.tokens)
        assert not draft or result.drafting.tokens == len(result.tokens)


@pytest.mark.parametrize(
    "form",
    [
        {"regex": "The answer is=[89], and that is=[xy]!"},
        {"lark": 'start: "The answer is=" /[89]/ ", and that is=" /[xy]/ "!"'},
    ],
    ids=["regex", "lark"],
)
def test_forced_tokens_take_no_pass(scripted, form):
    result = lk.generate(scripted, "x", seed=0, **form)
    assert (scripted.passes, len(result.tokens) > 25) == (2, True)
    assert lk.generate(scripted, "x", choices=["only"], n=2)[1].parsed == "only"
    assert scripted.passes == 2


def test_settings_that_forbid_a_forced_token_take_effect(scripted):
    (token,) = scripted.tokenize("o")
    for settings in (
        {"logit_bias": {token: -math.inf}},
        {"banned_sequences": ["on"]},
        {"mask": np.arange(scripted.vocab_size) != token},
        {"min_tokens": 9},
    ):
        with pytest.raises(lk.LogitsError):
            lk.generate(scripted, "x", choices=["only"], **settings)


def test_a_text_that_is_cut_short_has_no_value(scripted):
    for options in ({"max_tokens": 1}, {"max_tokens": 0}, {"stop": "2"}):
        result = lk.generate(scripted, "x", json_schema={"const": 321}, **options)
        with pytest.raises(lk.IncompleteError, match=result.finish_reason):
            _ = result.parsed
    with pytest.raises(ValueError, match="parsed needs"):
        _ = lk.generate(scripted, "x", max_tokens=1).parsed


def test_a_text_that_just_fits_is_complete(scripted):
    assert lk.generate(scripted, "x", json_schema={"const": 321}, max_tokens=3).parsed == 321


def test_a_lark_grammar_that_forces_text_for_ever_does_not_hang(scripted):
    result = lk.generate(scripted, "x", lark='start: /=+/ "=>"', max_tokens=600)
    assert (result.text, result.finish_reason) == ("=" * 600, "length")


def test_begun_json_is_not_begun_again(scripted):
    chat = [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": '{"name": "'}]
    with pytest.raises(ValueError, match="has begun the JSON"):
        lk.generate(scripted, chat, continue_final_message=True, json_schema=RECORD)


def test_a_further_end_token_ends_only_a_whole_text():
    engine = ScriptedEngine(bias={b"a": 30})
    result = lk.generate(engine, "x", regex="[ab]{3}", end_tokens=engine.tokenize("a"), seed=0)
    assert len(result.parsed) == 3


def test_a_special_token_counts_for_no_length():
    engine = ScriptedEngine(bias={b"<s>": 50})
    schema = {"type": "string", "minLength": 12, "maxLength": 12}
    assert len(lk.generate(engine, "x", json_schema=schema, seed=0).parsed) == 12


def test_beam_search_finds_the_likeliest_choice(scripted):
    choices = ["x", "yz", "yy", "zzz"]
    found = lk.beam_search(scripted, "x", 6, choices=choices, length_penalty=0)
    assert sorted(each.parsed for each in found) == sorted(choices)
    for each in found:
        score = lk.score(scripted, each.tokens, context="x")
        assert each.logprob == pytest.approx(score.logprob, abs=1e-4)
    assert all(
        each.parsed["age"] <= 120 for each in lk.beam_search(scripted, "x", json_schema=RECORD)
    )


def test_a_fusion(scripted):
    fused = lk.fuse([scripted, ScriptedEngine()], prompts=[None, "another prompt"])
    options = {"json_schema": RECORD, "seed": 3}
    drawn = lk.generate(fused, "x", logprobs=0, **options)
    assert lk.generate(fused, "x", **options).tokens == drawn.tokens
    assert list(drawn.parsed) == RECORD["required"]


def test_a_constraint_on_its_own(scripted):
    constraint = lk.Constraint(scripted, regex="[xy]z")
    x, y, z = scripted.tokenize("xyz")
    assert np.flatnonzero(constraint.allowed(None)).tolist() == [x, y]
    for token in (z, END, -1, scripted.vocab_size):
        with pytest.raises(ValueError, match="token"):
            constraint.accept(token)
    other = constraint.copy()
    constraint.accept(x)
    assert (constraint.forced_tokens, other.forced_tokens) == ([z], [])
    assert other.allowed(np.array([z, y])).tolist() == [False, True]
    constraint.accept(z)
    assert (constraint.is_finished, other.is_finished) == (True, False)


def test_a_result_holds_no_engine():
    engine = ScriptedEngine()
    result, alive = lk.generate(engine, "x", json_schema=RECORD), weakref.ref(engine)
    del engine
    gc.collect()
    assert alive() is None
    assert pickle.loads(pickle.dumps(result)).parsed == result.parsed


@pytest.mark.parametrize("fixture", ["engine", "transformers_engine"])
def test_real_models(request, fixture):
    engine = request.getfixturevalue(fixture)
    chat = [{"role": "user", "content": "Ann is 31. Describe her as JSON."}]
    options = {"json_schema": RECORD, "max_tokens": 60}
    results = [
        *lk.generate(engine, chat, n=2, seed=1, **options),
        lk.generate(engine, chat, draft="lookup", draft_length=2, seed=1, **options),
        *lk.beam_search(engine, chat, 2, **options),
    ]
    assert [list(each.parsed) for each in results] == [RECORD["required"]] * 5
    texts = [each.text for each in lk.beam_search(engine, chat, choices=["Yes", "No", "Maybe"])]
    assert len(set(texts)) == len(texts) > 1
    capital = lk.generate(engine, "France's capital is", choices=[" Rome", " Paris"], temperature=0)
    assert capital.parsed == " Paris"


def test_sentencepiece_keeps_a_leading_space(tiny_gguf):
    engine = lk.load(tiny_gguf)
    for text in (" a b", "ab", "▁é</s>"):
        assert lk.generate(engine, [1], choices=[text]).parsed == text
    assert engine.detokenize(engine.tokenize("a é")) == "a é"


def test_beam_search_under_gbnf(engine):
    found = lk.beam_search(engine, "1 + 1 =", 3, grammar='root ::= " " [0-9] ("!" | "?")')
    assert found[0].parsed[:2] == " 2"
    assert len({each.parsed for each in found}) > 1
