"""`logitkit serve`, as a process on loopback, through the `openai` client."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

import logitkit as lk
from logitkit.cli import main

CHAT = [{"role": "user", "content": "What is the capital of France?"}]
# The client marks plain completions so; the server has them all the same.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
ORIGIN = "http://localhost:3000"


@pytest.fixture(scope="module")
def client(smol_repo, smol_gguf, tiny_gguf):
    command = [sys.executable, "-m", "logitkit", "serve", "--port=0", "--n-ctx=256"]
    command += ["-m", smol_repo, "-m", tiny_gguf, "--ban=Paris", f"--allow-origin={ORIGIN}"]
    variables = os.environ | {"HOST": "127.0.0.2", "API_KEY": "secret"}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=variables) as process:
        try:
            line = process.stderr.readline()
            url = re.fullmatch(r"logitkit: serving at (http://127\.0\.0\.1:\d+/v1)\n", line)
            assert url, line
            direct = openai.DefaultHttpxClient(trust_env=False)
            with openai.OpenAI(
                base_url=url[1], api_key="secret", max_retries=0, timeout=60, http_client=direct
            ) as opened:
                yield opened
            process.send_signal(signal.SIGINT)
            assert (process.wait(30), process.stderr.read()) == (130, "")
        finally:
            process.kill()


def complete(client, prompt="Once upon a time", model="", max_tokens=8, **arguments):
    result = client.completions.create(
        model=model, prompt=prompt, max_tokens=max_tokens, **arguments
    )
    chunks = result if arguments.get("stream") else [result]
    return "".join(chunk.choices[0].text for chunk in chunks)


def test_draws_are_ours_with_the_servers_defaults(client, engine):
    settings = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}
    settings |= {"preset": "llama.cpp", "repetition_penalty": 1.1, "penalize_prompt": False}
    expected = lk.generate(engine, "It", max_tokens=8, seed=7, **settings).text
    assert complete(client, "It", seed=7) == expected
    assert complete(client, "It", seed=7, stream=True) == expected


def test_flags_hold_for_chats_and_after_a_switch_of_models(client, smol_repo, tiny_gguf):
    assert [model.id for model in client.models.list()] == [smol_repo, str(tiny_gguf)]
    with pytest.raises(openai.BadRequestError, match="logit_bias"):
        complete(client, model=str(tiny_gguf), logit_bias={"1000": 1})
    answer = client.chat.completions.create(
        model=smol_repo, messages=CHAT, max_tokens=9, temperature=0
    )
    assert "France" in answer.choices[0].message.content
    assert "Paris" not in answer.choices[0].message.content


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_that_names_no_model_is_told_the_served_name(client, smol_repo, stream):
    arguments = {"model": openai.NOT_GIVEN, "max_tokens": 1, "stream": stream}
    for result in (
        client.completions.create(prompt="It", **arguments),
        client.chat.completions.create(messages=CHAT, **arguments),
    ):
        assert {each.model for each in (result if stream else [result])} == {smol_repo}


def test_min_tokens_with_a_bias(client, engine):
    bias = {"2": 100, str(engine.tokenize("x")[0]): 60}
    assert complete(client, logit_bias=bias, extra_body={"min_tokens": 3}) == "xxx"


def test_a_schema_and_a_grammar(client):
    schema = {"properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    form = {"type": "json_object", "schema": schema}
    answer = client.chat.completions.create(model="", messages=CHAT, response_format=form)
    assert list(json.loads(answer.choices[0].message.content)) == ["ok"]
    assert complete(client, extra_body={"grammar": 'root ::= "é!"'}) == "é!"


def test_a_prompt_is_scored_as_harnesses_ask(client, engine):
    text = "The capital of France is Paris"
    ids = engine.tokenize(text)
    wanted = -lk.nll(engine.feed([lk.Feed(0, ids, len(ids))]).buffers[0][:-1], ids[1:])
    for prompt, count in ((text, 0), ([text], 1), (ids, 0), ([ids], 1)):
        result = client.completions.create(
            model="", prompt=prompt, echo=True, logprobs=2, max_tokens=count, temperature=0
        )
        (choice,) = result.choices
        assert choice.text == "".join(choice.logprobs.tokens) == text + "." * count
        found = choice.logprobs.token_logprobs[: len(ids)]
        assert found == pytest.approx([None, *wanted], abs=1e-4)
        top = choice.logprobs.top_logprobs[len(ids) - 1]
        assert max(top, key=top.get) == " Paris"


@pytest.mark.parametrize("count", [openai.NOT_GIVEN, 3], ids=["alone", "top"])
def test_chat_logprobs_streamed_and_not(client, count):
    arguments = {"model": "", "messages": CHAT, "max_tokens": 3, "temperature": 0}
    arguments |= {"logprobs": True, "top_logprobs": count}
    (whole,) = client.chat.completions.create(**arguments).choices
    chunks = [each.choices[0] for each in client.chat.completions.create(**arguments, stream=True)]
    streamed = [entry for chunk in chunks if chunk.logprobs for entry in chunk.logprobs.content]
    for entries in (whole.logprobs.content, streamed):
        assert "".join(entry.token for entry in entries) == whole.message.content
        assert [len(entry.top_logprobs) for entry in entries] == [count or 1] * 3
        assert all(-1 < entry.logprob == entry.top_logprobs[0].logprob < 0 for entry in entries)


def test_models_keep_no_logits(tiny_gguf):
    from logitkit.integrations.llama_cpp.server import describe_model

    unset = dict.fromkeys(["file", "revision", "weight_type", "cache_dir", "n_gpu_layers"])
    unset |= dict.fromkeys(
        ["n_ctx", "n_batch", "n_threads", "flash_attn", "kv_type", "max_sequences"]
    )
    assert describe_model(str(tiny_gguf), **unset).logits_all is False


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"logprobs": -1}, "logprobs"),
        ({"n": 2}, "n=2"),
        ({"extra_body": {"repetition_penalty": 2}}, "repetition_penalty"),
        ({"model": "mistyped"}, "mistyped"),
        ({"prompt": ["a", "b"]}, "one prompt"),
        ({"prompt": [5, 2**32 + 5], "echo": True}, "the id 4294967301"),
    ],
)
def test_a_bad_field_is_named(client, arguments, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        complete(client, **arguments)


def test_max_completion_tokens(client):
    answer = client.chat.completions.create(model="", messages=CHAT, max_completion_tokens=2)
    assert answer.usage.completion_tokens == 2


def test_a_bad_request_is_answered_and_the_server_lives(client):
    for stream, error in ((False, openai.BadRequestError), (True, openai.APIError)):
        with pytest.raises(error, match="invalid grammar: expecting"):
            complete(client, stream=stream, extra_body={"grammar": "root ::= ("})
    with pytest.raises(openai.BadRequestError, match="maximum context length is 256"):
        complete(client, "a " * 300)
    assert complete(client, "1, 2, 3,", max_tokens=2, temperature=0) == " 4"


def test_a_second_request_does_not_cut_off_a_stream(client):
    chunks = client.completions.create(
        model="", prompt="1, 2, 3, 4, 5, 6,", max_tokens=30, stream=True, temperature=0
    )
    next(chunks)
    with ThreadPoolExecutor() as pool:
        other = pool.submit(complete, client, max_tokens=1, temperature=0)
        assert list(chunks)[-1].choices[0].finish_reason is not None
        assert other.result()


def test_who_may_call(client):
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()
    for origin, allowed in ((ORIGIN, ORIGIN), ("http://localhost:4000", None)):
        response = client.models.with_raw_response.list(extra_headers={"Origin": origin})
        assert response.headers.get("access-control-allow-origin") == allowed


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--xtc-probability=2", "-m", "absent.gguf"], "xtc_probability"),
        (["-m", "absent.gguf"], "absent.gguf"),
        (["-m", __file__], "not a GGUF"),
        (["--port=70000"], "--port"),
        (["--host="], "--host"),
    ],
)
def test_errors_take_one_line(capfd, arguments, cause):
    assert main(["serve", "--port=0", *arguments]) == 1
    (line,) = capfd.readouterr().err.splitlines()
    assert cause in line


def test_a_port_in_use(capfd):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", f"--port={taken.getsockname()[1]}"]) == 1
    assert "cannot listen on 127.0.0.1" in capfd.readouterr().err


def test_a_config_file_would_replace_the_models(capfd, monkeypatch, tiny_gguf):
    monkeypatch.setenv("CONFIG_FILE", "models.json")
    assert main(["serve", "--port=0", "-m", str(tiny_gguf)]) == 1
    assert "CONFIG_FILE" in capfd.readouterr().err


def test_a_missing_extra_is_named(python):
    code = "import sys; sys.modules['uvicorn'] = None; import logitkit.__main__"
    assert b'pip install ".[server]"' in python("-c", code, "serve", "--port=0").stderr
