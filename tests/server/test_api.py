"""The real model through the `openai` client, held to the library's results."""

import json

import openai
import pydantic
import pytest
from lm_eval.api.instance import Instance
from lm_eval.models.openai_completions import LocalCompletionsAPI
from support import serving

import logitkit as lk

CHAT = [{"role": "user", "content": "What is the capital of France?"}]
DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}
DEFAULTS |= {"preset": "llama.cpp", "penalize_prompt": False}
# The client marks plain completions so; the server has them all the same.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


@pytest.fixture(scope="module")
def served(smol_gguf):
    with serving.command("-m", smol_gguf, "--n-ctx=1024") as running:
        yield running


@pytest.fixture
def complete(served):
    return lambda **fields: served.client.completions.create(model="any", **fields)


@pytest.fixture
def chat(served):
    return lambda **fields: served.client.chat.completions.create(
        **{"model": "any", "messages": CHAT} | fields
    )


def test_a_seed_gives_the_librarys_text_whatever_came_before(complete, engine, smol_gguf):
    expected = lk.generate(engine, "Once upon a time", max_tokens=16, seed=7, **DEFAULTS)
    for _ in range(2):
        reply = complete(prompt="Once upon a time", seed=7)
        assert (reply.choices[0].text, reply.choices[0].finish_reason) == (expected.text, "length")
    assert (reply.model, reply.usage.prompt_tokens, reply.usage.total_tokens) == (
        str(smol_gguf),
        4,
        20,
    )
    *chunks, last = complete(
        prompt="Once upon a time", seed=7, stream=True, stream_options={"include_usage": True}
    )
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected.text
    assert (last.choices, last.usage) == ([], reply.usage)
    assert len({complete(prompt="Once", max_tokens=6).choices[0].text for _ in range(4)}) > 1


@pytest.mark.parametrize("stream", [False, True])
def test_lists_of_prompts_with_n(complete, engine, stream):
    prompts = ["1, 2, 3,", engine.tokenize("a, b, c,")]
    reply = complete(prompt=prompts, n=2, temperature=0, max_tokens=5, stop=",", stream=stream)
    texts, reasons = [""] * 4, []
    for choice in (choice for each in (reply if stream else [reply]) for choice in each.choices):
        texts[choice.index] += choice.text
        reasons += filter(None, [choice.finish_reason])
    assert (texts, reasons) == ([" 4", " 4", " d", " d"], ["stop"] * 4)


def test_a_chat_with_parts_and_a_limit(chat):
    parts = [{"role": "developer", "content": "Be brief."}]
    parts.append({"role": "user", "content": [{"type": "text", "text": CHAT[0]["content"]}]})
    (choice,) = chat(messages=parts, temperature=0, user="me", store=False).choices
    assert ("Paris" in choice.message.content, choice.finish_reason) == (True, "stop")
    assert chat(max_completion_tokens=2).usage.completion_tokens == 2


def test_parse_gives_a_valid_model(served):
    class City(pydantic.BaseModel):
        name: str = pydantic.Field(max_length=12)
        is_capital: bool

    reply = served.client.chat.completions.parse(
        model="any", messages=CHAT, response_format=City, n=2
    )
    assert [type(choice.message.parsed) for choice in reply.choices] == [City, City]
    with pytest.raises(openai.LengthFinishReasonError):
        served.client.chat.completions.parse(
            model="any", messages=CHAT, response_format=City, max_completion_tokens=2
        )


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"response_format": {"type": "json_object", "schema": {"const": [1]}}}, "[1]"),
        ({"grammar": 'root ::= "é!"'}, "é!"),
        ({"guided_regex": "ab"}, "ab"),
        ({"structured_outputs": {"choice": ["x y"]}}, "x y"),
        ({"lark": 'start: "q"'}, "q"),
        ({"logit_bias": {"2": 100, "104": 60}, "min_tokens": 3}, "xxx"),
        ({"logit_bias": [[2, 100], [104, 60]], "ignore_eos": True, "n_predict": 2}, "xx"),
        ({"allowed_token_ids": [104], "max_tokens": 2}, "xx"),
        ({"grammar": 'root ::= "yes" | "no!"', "beams": 2, "bad_words": ["n", "no"]}, "yes"),
    ],
)
def test_constraints_and_biases_under_each_name(served, fields, text):
    assert served.complete(**fields) == text


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"repeat_penalty": 3, "repeat_last_n": 2}, {"repetition_penalty": 3, "penalty_window": 2}),
        ({"mirostat_mode": 2}, {"mirostat": 2, "top_k": None, "top_p": None, "min_p": None}),
        (
            {"samplers": ["temperature", "typ_p"], "typ_p": 0.5},
            {"order": ["temperature", "typical_p"], "typical_p": 0.5}
            | dict.fromkeys(["top_k", "top_p", "min_p"]),
        ),
        (
            {"xtc_probability": 1, "stop_token_ids": [30]},
            {"xtc_probability": 1, "end_tokens": [30]},
        ),
        ({"draft": "lookup", "draft_length": 3}, {"draft": "lookup", "draft_length": 3}),
    ],
)
def test_settings_take_effect(served, engine, theirs, ours):
    prompt = "One fish, two fish, one fish, two"
    expected = lk.generate(engine, prompt, max_tokens=10, seed=3, **DEFAULTS | ours)
    assert served.complete(prompt, max_tokens=10, seed=3, **theirs) == expected.text


def test_beams(complete, engine):
    expected = lk.beam_search(engine, "The sea is", 3, max_tokens=5, results=2)
    for fields in ({"beams": 3}, {"use_beam_search": True, "best_of": 3, "temperature": 0}):
        reply = complete(
            prompt="The sea is", n=2, max_tokens=5, extra_body=fields | {"cache_prompt": False}
        )
        assert [choice.text for choice in reply.choices] == [each.text for each in expected]


def test_an_echoed_prompt_is_scored(complete, engine):
    ids = engine.tokenize(text := "The capital of France is Paris")
    wanted = [None, *-lk.score(engine, ids).nll]
    for prompt, count in ((text, 0), ([text], 1), (ids, 0), ([ids], 1)):
        fields = {"echo": True, "logprobs": 2, "max_tokens": count, "temperature": 0}
        (choice,) = complete(prompt=prompt, **fields).choices
        assert choice.text == "".join(choice.logprobs.tokens) == text + "." * count
        assert choice.logprobs.token_logprobs[: len(ids)] == pytest.approx(wanted, abs=1e-4)
        assert choice.logprobs.text_offset[:3] == [0, 3, 11]
        top = choice.logprobs.top_logprobs[len(ids) - 1]
        assert max(top, key=top.get) == " Paris"
    (ended,) = complete(prompt=text, logit_bias={"2": 100}, **fields).choices
    assert (ended.text, ended.logprobs.tokens[-1]) == (text, "<|im_end|>")


@pytest.mark.parametrize("count", [openai.NOT_GIVEN, 3], ids=["alone", "top"])
def test_chat_logprobs_streamed_and_not(chat, count):
    fields = {"logprobs": True, "top_logprobs": count, "extra_body": {"choices": ["A 🦙!"]}}
    (whole,) = chat(**fields).choices
    streamed = [
        entry for each in chat(**fields, stream=True) for entry in each.choices[0].logprobs.content
    ]
    for entries in (whole.logprobs.content, streamed):
        assert bytes(byte for entry in entries for byte in entry.bytes).decode() == "A 🦙!"
        assert "".join(entry.token for entry in entries) == whole.message.content
        assert {len(entry.top_logprobs) for entry in entries} == {count or 0}
        assert all(
            entry.logprob <= top.logprob for entry in entries for top in entry.top_logprobs[:1]
        )


def test_a_forced_call(chat):
    parameters = {"properties": {"a": {"enum": [1, 2]}}, "required": ["a"]}
    tools = [{"type": "function", "function": {"name": "add", "parameters": parameters}}]
    (choice,) = chat(tools=tools, tool_choice="required").choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert json.loads(call.function.arguments)["a"] in (1, 2)
    with pytest.raises(openai.BadRequestError, match="tools"):
        chat(tools=tools)


def test_tokenize_and_detokenize(served, engine):
    tokens = engine.tokenize("Hi<|im_end|>", special=True)
    for name in ("content", "prompt"):
        assert served.ask("/tokenize", {name: "Hi<|im_end|>"})[1]["tokens"] == tokens
    assert served.ask("/tokenize", {"messages": CHAT})[1]["tokens"] == engine.tokenize_chat(CHAT)
    assert served.ask("/detokenize", {"tokens": tokens})[1]["content"] == "Hi<|im_end|>"
    assert served.ask("/detokenize", {"tokens": [2**40]})[0] == 400


def test_the_harness_gets_the_librarys_scores(smol_repo, smol_gguf, monkeypatch):
    """After the last pair, the likeliest token is the end token."""
    answered = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nHello! How can I help you"
    pairs = [("The capital of France is", each) for each in (" Paris", " a small town", " Rome")]
    pairs += [("Cats like", " milk"), (answered, " today?")]
    monkeypatch.setenv("OPENAI_API_KEY", serving.KEY)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    engine = lk.load(smol_gguf, n_ctx=512, invariant=True)
    assert (
        lk.generate(engine, "".join(pairs[-1]), temperature=0, max_tokens=1).finish_reason == "end"
    )
    with serving.command("-m", smol_gguf, "--n-ctx=512", "--invariant") as served:
        url = f"http://127.0.0.1:{served.port}/v1/completions"
        harness = LocalCompletionsAPI(base_url=url, model=smol_repo, batch_size=4, max_retries=1)
        found = harness.loglikelihood([Instance("", {}, pair, i) for i, pair in enumerate(pairs)])
    for (logprob, is_greedy), (context, text) in zip(found, pairs, strict=True):
        score = lk.score(engine, engine.tokenize(text), engine.tokenize(context, special=True))
        assert (logprob, is_greedy) == (pytest.approx(score.logprob), all(score.ranks == 1))
