"""Tool calls: forced ones, and those that a scripted model chooses to make."""

import json

import jsonschema
import pytest
from support.scripted import CALL, THINK, ScriptedEngine

import logitkit as lk

CHAT = [{"role": "user", "content": "What is 2 plus 3?"}]
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
ADD = {
    "type": "function",
    "function": {
        "name": "add",
        "parameters": {
            "type": "object",
            "properties": {"a": {"$ref": "#/$defs/digit"}, "b": DIGIT},
            "required": ["a", "b"],
            "$defs": {"digit": DIGIT},
        },
    },
}
TOOLS = [ADD, {"name": 'add "now"'}]
PLAIN = "{{ tools | tojson }}{% for m in messages %}{{ m.content }}{% endfor %}"


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@pytest.mark.parametrize(
    "vocabulary", [{"visible": CALL}, {"special": CALL}, {}, {"template": PLAIN}], ids=str
)
def test_forced_calls(vocabulary):
    engine, names = ScriptedEngine(**vocabulary), set()
    for seed in range(30):
        chat = [{"role": "user", "content": str(seed)}]
        chunks = lk.stream(engine, chat, tools=TOOLS, tool_choice="required", seed=seed)
        assert (list(chunks), chunks.generation.text) == ([], "")
        ((name, arguments, _),) = chunks.generation.tool_calls
        jsonschema.validate(
            arguments, ADD["function"]["parameters"] if name == "add" else {"const": {}}
        )
        names.add(name)
    assert names == {"add", 'add "now"'}
    for choice in ("add", ADD, {"type": "function", "function": {"name": "add"}}):
        for result in (
            lk.generate(engine, CHAT, tools=TOOLS, tool_choice=choice),
            *lk.beam_search(engine, CHAT, 2, tools=TOOLS, tool_choice=choice),
        ):
            assert [(each.name, list(each.arguments)) for each in result.tool_calls] == [
                ("add", ["a", "b"])
            ]


@pytest.mark.parametrize("flag", ["visible", "special"])
@pytest.mark.parametrize(
    ("reply", "text", "calls"),
    [
        ("Five.", "Five.", []),
        (
            f"So: {call('add', a=2)}\n{call('add', a='</tool_call>')}",
            "So: ",
            [{"a": 2}, {"a": "</tool_call>"}],
        ),
        (f"{call('other')}{call('add')}!", f"{call('other')}!", [{}]),
        ('<tool_call>{"name": "add", </tool_call>', '<tool_call>{"name": "add", </tool_call>', []),
        ("<tool_call>[1]</tool_call> <tool", "<tool_call>[1]</tool_call> <tool", []),
    ],
)
def test_calls_that_the_model_chooses(flag, reply, text, calls):
    engine = ScriptedEngine(reply, **{flag: CALL})
    chunks = lk.stream(engine, CHAT, tools=TOOLS, seed=0)
    assert "".join(chunks) == chunks.generation.text == text
    assert [each.arguments for each in chunks.generation.tool_calls] == calls
    assert len({each.id for each in chunks.generation.tool_calls}) == len(calls)


def test_a_call_after_a_thought_goes_back_into_the_chat():
    engine = ScriptedEngine(f"<think>Sum.</think>\n\n{call('add', a=2, b=3)}", visible=THINK + CALL)
    for choice in ("auto", "add"):
        result = lk.generate(engine, CHAT, tools=TOOLS, tool_choice=choice, seed=0)
        assert (result.reasoning, result.text) == ("Sum.", "")
    answer = {"role": "tool", "tool_call_id": result.tool_calls[0].id, "content": "5"}
    prompt = engine.detokenize(engine.tokenize_chat([*CHAT, result.message, answer]))
    assert '{"name": "add", "arguments": {"a": 2, "b": 3}}</tool_call>tool\n5' in prompt


def test_a_call_that_is_cut_short_is_no_call():
    result = lk.generate(ScriptedEngine(), CHAT, tools=TOOLS, tool_choice="add", max_tokens=30)
    assert (result.tool_calls, result.finish_reason) == ([], "length")
    assert result.text.startswith("<tool_call>")


def test_none_prevents_a_call():
    engine = ScriptedEngine(call("add"), visible=CALL)
    result = lk.generate(engine, CHAT, tools=TOOLS, tool_choice="none", max_tokens=1, seed=0)
    assert result.text != "<tool_call>"
    assert '"add"' in engine.detokenize(result.prompt_tokens)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": TOOLS}, "unsupported"),
        ({"tool_choice": "required"}, "tool_choice needs tools"),
        ({"tools": TOOLS, "tool_choice": "sub"}, "one of the tools, got 'sub'"),
        ({"tools": [ADD, ADD]}, "two tools"),
        ({"tools": ADD}, "tools must be a list"),
        ({"tools": [{"function": {}}]}, "tool 0"),
        ({"tools": TOOLS, "regex": "a"}, "no room"),
        ({"tools": TOOLS, "tool_choice": "add", "draft": "lookup", "draft_rule": "ratio"}, "ratio"),
        (
            {"tools": [{"name": "f", "parameters": {"not": {}}}], "tool_choice": "f"},
            "parameters of tool 'f': 'not' at #",
        ),
    ],
)
def test_refusals(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        lk.stream(ScriptedEngine(template=PLAIN), CHAT, **options)


@pytest.mark.parametrize("fixture", ["engine", "transformers_engine"])
def test_a_real_model_whose_template_has_no_tools(request, fixture):
    engine = request.getfixturevalue(fixture)
    (made,) = lk.generate(engine, CHAT, tools=TOOLS, tool_choice="add", temperature=0).tool_calls
    assert (made.name, made.arguments["a"]) == ("add", 2)
    with pytest.raises(ValueError, match="tools are unsupported"):
        lk.generate(engine, CHAT, tools=TOOLS)
