"""Messages as the OpenAI API has them, and the options of a chat, on both engines."""

import pytest
from support.tiny_gguf import write_llama
from support.tiny_transformers import make_model, make_tokenizer

import logitkit as lk

TURNS = "{% for m in messages %}{{ m.role }}:{{ m.content | trim }}{{ eos_token }}{% endfor %}"
TEMPLATE = (
    "{% if tools %}{{ tools[0].function.name }} {% endif %}{{ mood }}"
    + TURNS
    + "{% if add_generation_prompt %}assistant:{% endif %}"
)
USER = {"role": "user", "content": "hi"}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
CALLING = {"role": "assistant", "content": None, "refusal": None, "tool_calls": [CALL]}


@pytest.fixture(params=["llama.cpp", "transformers"])
def load(request, tmp_path):
    def load(template=TEMPLATE):
        if request.param == "llama.cpp":
            return lk.load(write_llama(tmp_path / "model.gguf", template))
        tokenizer = make_tokenizer()
        tokenizer.chat_template = template
        return lk.load(make_model(), tokenizer=tokenizer)

    return load


def shown(engine, messages, **options):
    """The prompt, with | for each end token."""
    tokens = engine.tokenize_chat(messages, **options)
    pieces = (b"|" if token in engine.end_tokens else engine.token_bytes(token) for token in tokens)
    return b"".join(pieces).decode().replace("| ", "|").removeprefix(" ")


def test_parts_and_roles(load):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [{"role": "developer", "content": parts}, CALLING, {"role": "tool", "content": "2"}]
    call = '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'
    assert shown(load(), messages) == f"system:a\nb|assistant:{call}|tool:2|assistant:"


def test_a_template_that_knows_them(load):
    engine = load(
        "{# 'developer' #}{{ messages[0].role }}"
        "{{ messages[1].tool_calls[0].function.arguments.a }}"
    )
    assert shown(engine, [{"role": "developer", "content": ""}, CALLING]) == "developer1"


def test_tools_and_kwargs_reach_the_template_as_text(load):
    options = {"tools": [{"name": "f</s>"}], "chat_template_kwargs": {"mood": "</s>glad "}}
    assert shown(load(), [USER], **options) == "f</s> </s>glad user:hi|assistant:"


def test_smollm3_has_its_own_name_for_tools(load):
    assert shown(load("{{ xml_tools[0].function.name }}"), [USER], tools=[{"name": "f"}]) == "f"


def test_continue_final_message(load):
    messages = [USER, {"role": "assistant", "content": "It is "}]
    assert shown(load(), messages, continue_final_message=True) == "user:hi|assistant:It is "


def test_scoring_takes_the_options(load):
    engine, mood = load(), {"chat_template_kwargs": {"mood": "sad"}}
    begun = [USER, {"role": "assistant", "content": "a"}]
    for messages, options in (([USER], mood), (begun, {"continue_final_message": True})):
        found = lk.score(engine, "b", messages, **options)
        wanted = lk.score(engine, found.tokens, engine.tokenize_chat(messages, **options))
        assert found.logprob == wanted.logprob
    assert b"".join(map(engine.token_bytes, found.tokens)) == b"b"
    for context in (None, "a", [5]):
        with pytest.raises(ValueError, match="chat_template_kwargs needs a list of messages"):
            lk.score(engine, "b c", context, **mood)
    with pytest.raises(TypeError, match="windw"):
        lk.score(engine, "b c", windw=3)


def test_what_would_be_lost_raises(load):
    engine = load(TURNS.replace("in messages", "in messages if m.role == 'user'"))
    image = {"role": "user", "content": [{"type": "image_url", "image_url": {}}]}
    for messages, options, message in [
        ([image], {}, "only text parts, got 'image_url'"),
        ([USER, {"role": "tool", "content": "2"}], {}, "drops messages with the role 'tool'"),
        ([CALLING | {"tool_calls": [{"function": {"name": "f", "arguments": "{"}}]}], {}, "JSON"),
        ([USER], {"tools": [{"name": "f"}]}, "tools are unsupported"),
        ([USER], {"chat_template_kwargs": {"enable_thinking": False}}, "no 'enable_thinking'"),
        ([USER], {"chat_template_kwargs": {"messages": []}}, "cannot set"),
        ([USER], {"continue_final_message": True}, "an assistant's text"),
        ([USER, {"role": "assistant", "content": "a"}], {"continue_final_message": True}, "drops"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            engine.tokenize_chat(messages, **options)


def test_detokenize(load):
    engine = load()
    tokens = engine.tokenize("a é</s>", start=False, special=True)
    assert engine.detokenize(tokens) == "a é"
    assert engine.detokenize(tokens, special=True) == "a é</s>"
    with pytest.raises(ValueError, match="token id"):
        engine.detokenize([engine.vocab_size])
