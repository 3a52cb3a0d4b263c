"""Thoughts, tool calls and bad fields, on a scripted engine."""

import json

import pytest
from gguf import TokenType
from hypothesis import HealthCheck, given, settings, strategies as st
from support import serving
from support.scripted import CALL, THINK, ScriptedEngine
from support.tiny_gguf import write_llama
from support.tiny_vocabulary import IDS

import logitkit as lk
from logitkit.server import fields

CHAT = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": {"name": "add"}}]
A_CALL = '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>'


@pytest.fixture(scope="module")
def served():
    engine = ScriptedEngine(f"<think>Hm.</think>So.{A_CALL * 2}", visible=THINK + CALL)
    with serving.app(engine, max_tokens=200) as running:
        yield running


def test_a_thought_and_calls_streamed_and_not(served):
    completions = served.client.chat.completions
    (whole,) = completions.create(model="", messages=CHAT, tools=TOOLS).choices
    with completions.stream(model="", messages=CHAT, tools=TOOLS) as stream:
        (joined,) = stream.get_final_completion().choices
    for choice in (whole, joined):
        message = choice.message
        assert (message.reasoning_content, message.content) == ("Hm.", "So.")
        assert [json.loads(call.function.arguments) for call in message.tool_calls] == [
            {"a": 1}
        ] * 2
        assert choice.finish_reason == "tool_calls"
    single = completions.create(model="", messages=CHAT, tools=TOOLS, parallel_tool_calls=False)
    assert len(single.choices[0].message.tool_calls) == 1


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "bad",
    [
        {"temprature": 1},
        {"temperature": -1},
        {"top_p": 7},
        {"top_k": "a"},
        {"repeat_penalty": -1},
        {"n": 0},
        {"n": 2000},
        {"best_of": 3},
        {"length_penalty": 2},
        {"max_tokens": 1, "max_completion_tokens": 2},
        {"seed": 1.5},
        {"stop": ["a"] * 300},
        {"logit_bias": {"9999": 1}},
        {"top_logprobs": 2},
        {"logprobs": 3},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"not": {}}}}},
        {"response_format": {"type": "yaml"}},
        {"response_format": {"type": "json_object", "json_schema": {"schema": {}}}},
        {"response_format": {"schema": {}}},
        {"n": 10**400},
        {"beams": 8},
        {"beams": 2, "max_tokens": 0, "n": 2},
        {"n": 1024, "bad_words": ["a" * 1000] * 9},
        {"n": 1024, "top_logprobs": 20, "logprobs": True},
        {"messages": [{"role": "usr", "content": "a"}]},
        {"messages": [{"role": "user", "content": "x" * 5000}]},
        {"guided_regex": "("},
        {"draft": "a/model"},
        {"processors": []},
        {"echo": True},
        {"modalities": ["audio"]},
        {"functions": TOOLS},
        {"tools": [{"type": "function", "function": {"name": "add", "strict": True}}]},
        {"messages": []},
        {"messages": [{"role": "user", "content": "a" * 200_000}]},
        {"stream_options": {"continuous_usage_stats": True}},
    ],
    ids=lambda bad: list(bad)[-1],
)
def test_a_bad_field_is_named(served, bad, stream):
    status, reply = served.ask("/v1/chat/completions", {"messages": CHAT, "stream": stream} | bad)
    assert (status, reply["error"]["type"]) == (400, "invalid_request_error")
    assert reply["error"]["param"] == list(bad)[-1]
    assert list(bad)[-1] in reply["error"]["message"]


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff", b"[" * 10**5, b'{"\\ud800": 1}'])
def test_a_bad_body(served, body):
    status, reply = served.ask("/v1/completions", body)
    assert (status, list(reply)) == (400, ["error"])


def test_a_suffix_is_filled_in_or_refused(served, tmp_path):
    names = {"b": "<|fim_prefix|>", "c": "<|fim_suffix|>", "d": "<|fim_middle|>"}
    respelled = {old: (new, TokenType.CONTROL) for old, new in names.items()}
    engine = lk.load(write_llama(tmp_path / "model.gguf", respelled=respelled))
    with serving.app(engine) as filling:
        filling.complete("hi", suffix="e", max_tokens=1)
        assert engine.tokens(0) == [IDS[name] for name in ("<s>", "b", "▁hi", "c", "e", "d")]
    assert served.ask("/v1/completions", {"suffix": "e"})[1]["error"]["param"] == "suffix"


def test_a_prompt_that_does_not_fit(served):
    for prompt in ("x" * 4096, "x" * 10**6):
        status, reply = served.ask("/v1/completions", {"prompt": prompt})
        assert (status, reply["error"]["code"]) == (400, "context_length_exceeded")


NUMBERS = st.integers(-2, 5) | st.sampled_from([2**31, 2**64, 10**400]) | st.floats()
WORDS = st.sampled_from(["", "a", "\ud800", "\0", "lookup", "type", "role", "content", "function"])
VALUES = st.recursive(
    st.none() | st.booleans() | NUMBERS | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=5,
)
NAMES = sorted({*fields.COMPLETION, *fields.CHAT, "model", "samplers", "content", "tokens"})
BASES = {
    "/v1/completions": {"prompt": "a", "max_tokens": 2},
    "/v1/chat/completions": {"messages": CHAT, "max_tokens": 2},
    "/tokenize": {},
    "/detokenize": {},
}


@settings(
    max_examples=1500,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(
    st.sampled_from(list(BASES)[:2] * 5 + list(BASES)),
    st.dictionaries(st.sampled_from(NAMES), VALUES, max_size=2),
)
def test_no_input_gives_500(served, path, extra):
    status, reply = served.ask(path, BASES[path] | extra)
    assert status in (200, 400), reply
    assert "server_error" not in str(reply)
