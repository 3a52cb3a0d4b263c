"""`logitkit generate`, as a process where that matters."""

import io
import re
import signal
import subprocess
import sys

import pytest

import logitkit as lk
from logitkit.cli import main
from logitkit.sampler import SETTINGS

COUNTING = ["1, 2, 3, 4,", "--raw", "--temperature", "0"]
ENDLESS = [*COUNTING, *(f"--logit-bias={token}=-inf" for token in (0, 2, 4))]


@pytest.fixture
def run(smol_gguf, capfd, monkeypatch):
    def run(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        capfd.readouterr()
        try:
            status = main(["generate", *map(str, arguments)])
        except SystemExit as error:
            status = error.code
        return status, *capfd.readouterr()

    return run


@pytest.fixture
def endless(smol_gguf):
    command = [sys.executable, "-m", "logitkit", "generate", *ENDLESS]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.read(3) == b" 5,"
        yield process
        process.kill()


def test_answers_offline_with_the_default_model(python, smol_gguf):
    result = python(
        *["-m", "logitkit", "generate", "What is the capital of France?"],
        *["--seed", 1, "--max-tokens", 16],
        HF_HUB_OFFLINE=1,
    )
    assert (result.returncode, result.stderr) == (0, b"")
    assert b"Paris" in result.stdout


def test_defaults_are_llama_cpps_and_the_reported_seed_repeats(run, engine):
    _, out, err = run("Tell a story.", "--system", "Be odd.", "--max-tokens", 20, "--stats")
    messages = [
        {"role": "system", "content": "Be odd."},
        {"role": "user", "content": "Tell a story."},
    ]
    cuts = {"top_k": 40, "top_p": 0.95, "min_p": 0.05, "temperature_last": True}
    seed = int(re.match(r"seed (\d+);", err)[1])
    text = lk.generate(engine, messages, seed=seed, max_tokens=20, temperature=0.8, **cuts).text
    assert out == text.removesuffix("\n") + "\n"


def test_stops_and_bias(run, engine):
    assert run(*COUNTING, "--stop", "x", "--stop", ", 7") == (0, " 5, 6\n", "")
    (token,) = engine.tokenize("é")
    assert run(*COUNTING, "--max-tokens", 2, "--logit-bias", f"{token}=99") == (0, "éé\n", "")


def test_standard_input_with_bom_and_crlf(run):
    flags = ["--seed", 3, "--max-tokens", 10]
    saved = b"\xef\xbb\xbfName a fruit.\r\nA red one.\r\n"
    assert run("-", *flags, stdin=saved) == run("Name a fruit.\nA red one.", *flags)


def test_full_context_is_reported(run):
    status, out, err = run(*COUNTING, "--n-ctx", 14)
    assert (status, out) == (0, " 5,\n")
    assert "--n-ctx" in err


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ([], 2, "prompt"),
        ([" "], 1, "empty"),
        (["", "--raw"], 1, "empty"),
        (["-"], 1, "not UTF-8"),
        (["hi", "--raw", "--system", "x"], 2, "--raw"),
        (["hi", "--logit-bias", "5"], 2, "ID=OFFSET"),
        (["hi", "--logit-bias", "99999=1"], 1, "99999"),
        (["hi", "--top-k", "many"], 2, "--top-k"),
        (["hi", "--temperature", "-1", "-m", "absent.gguf"], 1, "temperature"),
        (["hi", "--seed", "-1", "-m", "absent.gguf"], 1, "seed"),
        (["hi", "--max-tokens", "-1", "-m", "absent.gguf"], 1, "--max-tokens"),
        (["hi", "-m", "absent.gguf"], 1, "absent.gguf"),
        (["hi", "-m", __file__], 1, "not a GGUF"),
        (["hi", "-m", "a.gguf", "-m", "b.gguf"], 1, "more than once"),
        (["hi", "--n-ctx", "8"], 1, "no room"),
    ],
)
def test_errors_take_one_line(run, arguments, status, cause):
    actual, out, err = run(*arguments, stdin=b"\xff")
    assert (actual, out, err.count("\n")) == (status, "", 1)
    assert cause in err


def test_ctrl_c(endless):
    endless.send_signal(signal.SIGINT)
    assert endless.wait(30) == 130
    assert endless.stdout.read().endswith(b"\n")
    assert endless.stderr.read() == b""


def test_closed_pipe(endless):
    endless.stdout.close()
    assert endless.wait(30) == 141
    assert endless.stderr.read() == b""


def test_help_lists_every_setting_and_imports_no_host(python):
    result = python("-X", "importtime", "-m", "logitkit", "generate", "--help")
    assert result.returncode == 0
    for setting in SETTINGS:
        assert f"--{setting.name.replace('_', '-')}" in result.stdout.decode()
    assert b"logitkit.cli.options" in result.stderr
    assert not re.search(rb"llama_cpp|gguf|huggingface_hub|torch", result.stderr)
