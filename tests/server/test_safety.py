"""Clients that leave, stall or ask too much, and who may call."""

import json
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import openai
import pytest
from support import serving
from support.scripted import ScriptedEngine

from logitkit.cli import main
from logitkit.server import exchange

ORIGIN = "http://localhost:3000"
ENDLESS = {"prompt": "hi", "max_tokens": 4000, "ignore_eos": True}
PATH = "/v1/completions"


class SteppedEngine(ScriptedEngine):
    """Each pass takes a permit. It has one sequence."""

    max_sequences = 1

    def __init__(self):
        super().__init__()
        self.permits, self.fed = threading.Semaphore(0), []

    def feed(self, feeds):
        assert self.permits.acquire(timeout=30)
        self.fed.append(len(feeds[0].tokens))
        return super().feed(feeds)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_slot_within_a_step(stream):
    with serving.app(engine := SteppedEngine()) as served:
        first = served.send(PATH, ENDLESS | {"stream": stream, "regex": "[a-z]{999}"})
        engine.permits.release(3)
        served.wait_for_load(1)
        if stream:
            assert first.getresponse().readline().startswith(b"data: ")
        first.close()
        served.wait_for_load(0)
        engine.permits.release(2)  # One for the pass in progress, and one for the next request.
        assert served.ask(PATH, {"prompt": "xyzxyz", "max_tokens": 1})[0] == 200
        assert engine.fed[-1] == 6
        engine.permits.release(99)


def test_a_request_that_is_left_while_it_is_prepared_stops_and_is_counted():
    engine, entered, release = ScriptedEngine(), threading.Semaphore(0), threading.Event()
    tokenize = engine.tokenize

    def slowly(text, **options):
        entered.release()
        release.wait(30)
        return tokenize(text, **options)

    engine.tokenize = slowly
    with serving.app(engine) as served:
        with closing(served.send(PATH, {"prompt": ["a", "b", "c"]})):
            assert entered.acquire(timeout=30)
        assert [served.ask("/health")[1]["choices_in_progress"] for _ in range(20)] == [3] * 20
        release.set()
        served.wait_for_load(0)
    assert not entered.acquire(blocking=False)


def test_a_reply_that_is_never_read_is_dropped(monkeypatch):
    monkeypatch.setattr(exchange, "_SECONDS_TO_READ", 0)
    fields = {"stream": True, "logprobs": 128, "max_tokens": 250, "n": 8, "logit_bias": {"1": -99}}
    with (
        serving.app(ScriptedEngine()) as served,
        closing(served.send(PATH, {"prompt": "a"} | fields)) as stalled,
    ):
        stalled.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
        reply = stalled.getresponse()
        served.wait_for_load(0)
        assert b"lay unread" in reply.read()[-200:]


def test_a_full_queue_answers_at_once():
    with serving.app(engine := SteppedEngine(), max_queue=3) as served:
        with closing(served.send(PATH, ENDLESS | {"n": 2})):
            served.wait_for_load(2)
            status, reply = served.ask(PATH, {"prompt": ["a", "b"]})
            assert (status, reply["error"]["type"]) == (429, "rate_limit_error")
            assert served.ask(PATH, {"prompt": "a", "n": 4})[0] == 400
        engine.permits.release(99)


@pytest.fixture(scope="module")
def served(smol_gguf, tiny_gguf):
    flags = ["-m", tiny_gguf, "-m", smol_gguf, "--ban=Paris", f"--allow-origin={ORIGIN}"]
    with serving.command(*flags, "--n-ctx=4096", "--allow-host=llm.test") as running:
        yield running


def test_models_take_turns_and_the_flags_hold(served, smol_gguf, tiny_gguf):
    names = [str(tiny_gguf), str(smol_gguf)]
    assert [model.id for model in served.client.models.list()] == names

    def ask(model):
        fields = {"prompt": "The capital of France is", "temperature": 0, "max_tokens": 4}
        return served.ask(PATH, fields | {"model": model, "bad_words": ["zebra"]})[1]

    with ThreadPoolExecutor() as pool:
        replies = list(pool.map(ask, [*names, None, names[1]]))
    assert [each["model"] for each in replies] == names * 2
    first, second, third, _ = (each["choices"][0]["text"] for each in replies)
    assert first == third != second
    assert "Paris" not in second
    with pytest.raises(openai.NotFoundError, match="mistyped"):
        served.client.chat.completions.create(model="mistyped", messages=[])


def test_a_client_that_stops_reading_delays_nobody(served):
    """Its reply is many times what the sockets hold."""
    fields = {"stream": True, "logprobs": 128, "max_tokens": 200, "n": 8}
    with closing(served.send(PATH, ENDLESS | fields)) as stalled:
        reply = stalled.getresponse()
        assert served.ask(PATH, {"prompt": "hi"})[0] == 200
        served.wait_for_load(0)
        assert reply.read().endswith(b"data: [DONE]\n\n")


def test_a_slow_grammar_fails_alone(served):
    slow = 'root ::= e\ne ::= t "+" e | t "-" e | t\nt ::= "(" e ")" | "1"'
    brackets = served.ask("/tokenize", {"content": "("})[1]["tokens"][-1:]
    healthy = {"grammar": 'root ::= "a" [b]{900} "c"', "max_tokens": 1000, "stream": True}
    with closing(served.send(PATH, {"prompt": "hi"} | healthy)) as other:
        lines = other.getresponse()
        status, reply = served.ask(
            PATH, ENDLESS | {"grammar": slow, "logit_bias": [[*brackets, 99]]}
        )
        assert (status, reply["error"]["param"]) == (400, "grammar")
        assert "within 0.5 s" in reply["error"]["message"]
        chunks = [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]
    assert "".join(each["choices"][0]["text"] for each in chunks) == "a" + "b" * 900 + "c"
    assert "invalid grammar: expecting" in str(served.ask(PATH, {"grammar": "root ::= ("}))


def test_who_may_call(served):
    with pytest.raises(openai.AuthenticationError):
        served.client.with_options(api_key="wrong").models.list()
    assert served.ask("/health", headers={})[0] == 200
    for origin, allowed in ((ORIGIN, ORIGIN), ("http://localhost:4000", None)):
        reply = served.client.models.with_raw_response.list(extra_headers={"Origin": origin})
        assert reply.headers.get("access-control-allow-origin") == allowed
    hosts = ("localhost:80", "[::1]", "llm.test", "other.test")
    assert [served.ask("/health", headers={"Host": each})[0] for each in hosts] == [
        200,
        200,
        200,
        400,
    ]
    assert served.ask(PATH, {}, serving.HEADERS | {"Content-Type": "text/plain"})[0] == 415


@pytest.mark.parametrize(("key", "status"), [("wrong", 401), (serving.KEY, 413)])
def test_a_large_body_is_refused_before_it_is_sent(served, key, status):
    headers = {"Authorization": f"Bearer {key}", "Content-Length": str(50 * 10**6)}
    assert served.ask(PATH, b"{", serving.HEADERS | headers)[0] == status


def test_a_client_that_sends_all_of_a_large_body_gets_its_status(served):
    with pytest.raises(openai.APIStatusError) as caught:
        served.client.chat.completions.create(model="", messages=[{"content": "a" * 50 * 10**6}])
    assert caught.value.status_code == 413


def test_sigterm_ends_each_request_and_then_the_process(smol_gguf):
    with serving.command("-m", smol_gguf, "--n-ctx=4096") as served:
        streamed, whole = (served.send(PATH, ENDLESS | {"stream": each}) for each in (True, False))
        with closing(streamed), closing(whole):
            lines = streamed.getresponse()
            served.wait_for_load(2)
            served.process.terminate()
            assert (
                "shutting down" in json.loads(lines.read().split(b"data: ")[-1])["error"]["message"]
            )
            assert whole.getresponse().status == 503
        assert (served.process.wait(30), served.process.stderr.read()) == (-signal.SIGTERM, "")


def test_a_fusion_of_both_engines(smol_repo, smol_gguf):
    flags = ["-m", smol_gguf, "--engine=llama.cpp", "-m", smol_repo, "--engine=transformers"]
    with serving.command(*flags, "--fuse", "--weights=1,2", "--n-ctx=256") as served:
        fields = {"prompt": "1, 2, 3,", "temperature": 0, "max_tokens": 2, "echo": True}
        _, reply = served.ask(PATH, fields | {"logprobs": 1, "grammar": "root ::= .+"})
    assert (reply["model"], reply["choices"][0]["text"]) == (
        f"{smol_gguf} + {smol_repo}",
        "1, 2, 3, 4",
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--xtc-probability=2", "-m", "absent.gguf"], "xtc_probability"),
        (["-m", "absent.gguf"], "absent.gguf"),
        (["-m", __file__], "not a GGUF"),
        (["--port=70000"], "--port"),
        (["--host="], "--host"),
        (["--weights=1,2", "-m", "a", "-m", "b"], "need --fuse"),
    ],
)
def test_errors_take_one_line(capfd, arguments, cause):
    assert main(["serve", "--port=0", *arguments]) == 1
    (line,) = capfd.readouterr().err.splitlines()
    assert cause in line


def test_another_address_needs_a_key_before_anything_is_bound(capfd, monkeypatch):
    def refuse(*_, **__):
        raise OSError(0, "it would have bound")

    monkeypatch.setattr(socket, "create_server", refuse)
    monkeypatch.delenv("API_KEY", raising=False)
    for flags, cause in ([], "API_KEY"), (["--no-api-key"], "would have bound"):
        assert main(["serve", "--host=0.0.0.0", *flags]) == 1
        assert cause in capfd.readouterr().err


def test_a_port_in_use(capfd):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", f"--port={taken.getsockname()[1]}"]) == 1
    assert "cannot listen on 127.0.0.1" in capfd.readouterr().err


def test_another_servers_variable_is_not_ignored(capfd, monkeypatch):
    monkeypatch.setenv("CHAT_FORMAT", "chatml")
    assert main(["serve", "--port=0"]) == 1
    assert "CHAT_FORMAT" in capfd.readouterr().err


def test_a_missing_extra_is_named(python):
    code = "import sys; sys.modules['uvicorn'] = None; import logitkit.__main__"
    assert b'pip install ".[server]"' in python("-c", code, "serve", "--port=0").stderr
