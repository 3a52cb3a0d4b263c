"""`logitkit chat`, and the flags for a reply's form."""

import io
import json
import os
import pty
import re
import signal
import subprocess
import sys

import pytest
from support.scripted import THINK, ScriptedEngine

import logitkit as lk
from logitkit.cli import main, models

GREEDY = ["--temperature", 0, "--max-tokens", 12]


@pytest.fixture
def run(capfd, monkeypatch):
    """Runs a command on this engine."""

    def run(engine, *arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        monkeypatch.setattr(models, "load_engine", lambda *_: engine or pytest.fail("it loaded"))
        capfd.readouterr()
        return main(list(map(str, arguments))), *capfd.readouterr()

    return run


def test_a_conversation_remembers_and_reuses_the_cache(run, engine, smol_gguf, monkeypatch):
    messages, texts = [], []
    for text in ("My name is Ada.\nHi!", "What is my name?"):
        messages.append({"role": "user", "content": text})
        result = lk.generate(engine, messages, temperature=0, max_tokens=12, reuse_prompt=True)
        messages.append(result.message)
        texts.append(result.text + "\n")
    fed, own = [], lk.load(smol_gguf, n_ctx=1024)
    feed = own.feed
    monkeypatch.setattr(own, "feed", lambda feeds: fed.extend(feeds[0].tokens) or feed(feeds))
    lines = "\ufeffMy name is Ada.\\\r\nHi!\r\n\r\nWhat is my name?\r\n/exit\r\nunread".encode()
    assert run(own, "chat", *GREEDY, stdin=lines) == (0, "".join(texts), "")
    assert "Ada" in texts[1]
    assert len(fed) < len(result.prompt_tokens) + len(result.tokens) + 3


def test_clear_forgets_all_but_the_system_message(run):
    engine = ScriptedEngine("ok")
    seen, tokenize = [], engine.tokenize_chat
    engine.tokenize_chat = lambda messages: seen.append(messages) or tokenize(messages)
    assert run(engine, "chat", "--system", "S", stdin=b"a\nb\n/clear\nc")[:2] == (0, "ok\n" * 3)
    assert [[each["content"] for each in chat] for chat in seen[-2:]] == [
        ["S", "a", "ok", "b"],
        ["S", "c"],
    ]


def test_in_a_terminal_ctrl_c_ends_only_the_answer(smol_gguf):
    ours, theirs = pty.openpty()
    endless = [f"--logit-bias={token}=-inf" for token in (0, 2, 4)]
    command = [sys.executable, "-m", "logitkit", "chat", *endless]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, stdin=theirs, **pipes) as process:
        os.write(ours, b"Count.\n")
        assert len(process.stdout.read(20)) == 20
        process.send_signal(signal.SIGINT)
        os.write(ours, b"\x04")
        _, errors = process.communicate(timeout=60)
    for descriptor in (ours, theirs):
        os.close(descriptor)
    assert process.returncode == 0
    assert b"interrupted" in errors


@pytest.mark.parametrize("command", [["chat"], ["generate", "-"]], ids=str)
def test_a_thought_goes_to_standard_error(run, command):
    engine = ScriptedEngine("<think>Hm\x1b</think>ok", visible=THINK)
    assert run(engine, *command, stdin=b"Why?") == (0, "ok\n", "Hm\\x1b\n")
    off = ["--chat-template-kwargs", '{"enable_thinking": false}', "--choice", "a"]
    assert run(ScriptedEngine(visible=THINK), *command, *off, stdin=b"Why?") == (0, "a\n", "")


@pytest.mark.parametrize("mode", [[], ["--beams", 2], ["--samples", 1]], ids=str)
@pytest.mark.parametrize(
    "form",
    [
        ["--regex", "1[23]0"],
        ["--choice", "120", "--choice", "130"],
        ["--lark", 'start: "1" ("2" | "3") "0"'],
        ["--json-schema", '{"enum": [120, 130]}'],
    ],
    ids=lambda form: form[0],
)
def test_forms_and_an_answer_that_is_cut_short(run, form, mode):
    status, out, _ = run(ScriptedEngine(), "generate", "x", *form, *mode)
    assert status == 0
    assert re.fullmatch("1[23]0\n", out)
    status, out, err = run(ScriptedEngine(), "generate", "x", *form, *mode, "--max-tokens", 1)
    assert (status, out[0]) == (1, "1")
    assert "incomplete: --max-tokens cut it short" in err


def test_json_has_the_reasoning(run):
    engine = ScriptedEngine("<think>Hm</think>ok", visible=THINK)
    fields = json.loads(run(engine, "generate", "x", "--json")[1])
    assert (fields["reasoning"], fields["text"]) == ("Hm", "ok")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--regex", "("], "invalid regex"),
        (["--json-schema", '{"not": {}}'], "'not' at #"),
        (["--chat-template-kwargs", "[]"], "no JSON object"),
        (["--reasoning-budget", -1], "at least 0"),
    ],
)
def test_mistakes_show_before_a_model_is_loaded(run, flags, message):
    for command in (["chat"], ["generate", "x"]):
        status, _, err = run(None, *command, *flags)
        assert (status, message in err) == (1, True)
