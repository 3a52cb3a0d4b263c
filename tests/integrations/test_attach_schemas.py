"""`response_format` and the schemas of tools, on an attached `Llama`."""

import json

import jsonschema
import pytest
from llama_cpp import Llama
from support.tiny_gguf import write_llama

import logitkit as lk

CHAT = [{"role": "user", "content": "hi"}]
# llama-cpp-python's converter drops the bounds, and never returns from that pattern.
SCHEMA = {
    "type": "object",
    "properties": {
        "n": {"type": "integer", "minimum": 500, "maximum": 510},
        "s": {"type": "string", "pattern": "^</s>]$"},
    },
    "required": ["n", "s"],
    "additionalProperties": False,
}
TOOL = {"type": "function", "function": {"name": "f", "parameters": SCHEMA}}


@pytest.fixture(scope="module")
def gguf(tmp_path_factory):
    return str(
        write_llama(tmp_path_factory.mktemp("schemas") / "model.gguf", "{{ messages[0].content }}")
    )


@pytest.fixture
def llm(gguf):
    return lk.attach(Llama(gguf, verbose=False))


@pytest.mark.parametrize(
    "form",
    [
        {"type": "json_object", "schema": SCHEMA},
        {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}},
    ],
)
def test_response_format(llm, form):
    choice = llm.create_chat_completion(CHAT, response_format=form, seed=1)["choices"][0]
    jsonschema.validate(json.loads(choice["message"]["content"]), SCHEMA)
    chunks = llm.create_chat_completion(CHAT, response_format=form, seed=1, stream=True)
    texts = [chunk["choices"][0]["delta"].get("content", "") for chunk in chunks]
    assert "".join(texts) == choice["message"]["content"]


@pytest.mark.parametrize(
    "options",
    [
        {"tools": [TOOL], "tool_choice": TOOL},
        {"tools": [TOOL], "tool_choice": "required"},
        {"functions": [TOOL["function"]], "function_call": {"name": "f"}},
    ],
)
def test_a_forced_call(llm, options):
    choice = llm.create_chat_completion(CHAT, seed=1, **options)["choices"][0]
    jsonschema.validate(json.loads(choice["message"]["function_call"]["arguments"]), SCHEMA)
    assert choice["finish_reason"] == "tool_calls"
    assert TOOL["function"]["parameters"] is SCHEMA
    reply = llm.create_chat_completion(CHAT, stop=",", **options)
    assert reply["choices"][0]["finish_reason"] == "stop"
    short = options | {"max_tokens": 3}
    *_, last = llm.create_chat_completion(CHAT, stream=True, **short)
    for reply in (llm.create_chat_completion(CHAT, **short), last):
        assert reply["choices"][0]["finish_reason"] == "length"


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_the_function_calling_handler(gguf, choice):
    llm = lk.attach(Llama(gguf, chat_format="chatml-function-calling", n_ctx=2048, verbose=False))
    schema = SCHEMA | {"properties": SCHEMA["properties"] | {"s": {"const": "a"}}}
    tool = {"type": "function", "function": {"name": "f", "parameters": schema}}
    reply = llm.create_chat_completion(CHAT, tools=[tool], tool_choice=choice, seed=1)
    calls = reply["choices"][0]["message"]["tool_calls"]
    assert calls
    for call in calls:
        jsonschema.validate(json.loads(call["function"]["arguments"]), schema)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"response_format": {"type": "json_object", "schema": {"not": {}}}}, "'not' at #"),
        ({"response_format": {"type": "json_schema"}}, "response_format must"),
        ({"response_format": "json"}, "response_format must"),
        ({"tools": [TOOL, {"name": "g"}], "tool_choice": "required"}, "name one tool"),
        (
            {"tools": [TOOL], "tool_choice": TOOL, "response_format": {"type": "json_object"}},
            "takes no",
        ),
    ],
)
def test_refusals(llm, options, message):
    with pytest.raises(ValueError, match=message):
        llm.create_chat_completion(CHAT, **options)
