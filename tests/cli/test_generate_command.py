"""`logitkit generate`, as a process where that matters."""

import io
import json
import re
import signal
import subprocess
import sys

import pytest

import logitkit as lk
from logitkit.cli import main
from logitkit.sampler.settings import SCALARS

COUNTING = ["1, 2, 3, 4,", "--raw", "--temperature", "0"]
CUTS = {"top_k": 40, "top_p": 0.95, "min_p": 0.05}
ORDER = ["min_p", "temperature", "top_p", "top_k"]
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
    cuts = CUTS | {"temperature_last": True}
    seed = int(re.match(r"seed (\d+);", err)[1])
    text = lk.generate(engine, messages, seed=seed, max_tokens=20, temperature=0.8, **cuts).text
    assert out == text.removesuffix("\n") + "\n"


def test_stops_and_bias(run, engine):
    assert run(*COUNTING, "--stop", "x", "--stop", ", 7") == (0, " 5, 6\n", "")
    (token,) = engine.tokenize("é")
    assert run(*COUNTING, "--max-tokens", 2, "--logit-bias", f"{token}=99") == (0, "éé\n", "")


@pytest.mark.parametrize(
    ("flags", "settings"),
    [
        ("--mirostat 2", {"mirostat": 2, "temperature_last": True}),
        ("--mirostat 1 --top-k 5", {"mirostat": 1, "top_k": 5, "temperature_last": True}),
        ("--preset vllm", {"preset": "vllm", **CUTS}),
        ("--order min_p,temperature,top_p,top_k", {"order": ORDER, **CUTS}),
        (
            "--preset mlx --dry-multiplier 2 --dry-breaker x --ban the --penalty-exempt 5 "
            "--xtc-exempt 6 --xtc-exempt 7 --end-token 8 --no-penalize-prompt",
            {"preset": "mlx", "dry_multiplier": 2, "dry_breakers": ["x"], **CUTS}
            | {"banned_sequences": ["the"], "penalty_exempt": [5], "xtc_exempt": [6, 7]}
            | {"end_tokens": [8], "penalize_prompt": False},
        ),
        ("--no-dry-breakers", {"dry_breakers": [], "temperature_last": True, **CUTS}),
    ],
)
def test_flags_reach_the_sampler(run, monkeypatch, tiny_gguf, flags, settings):
    calls = []

    def stream(*arguments, **keywords):
        calls.append({name: value for name, value in keywords.items() if value is not None})
        return lk.stream(*arguments, **keywords)

    monkeypatch.setattr("logitkit.cli.generate.stream", stream)
    assert run("hi", "-m", tiny_gguf, "--max-tokens", 2, *flags.split())[0] == 0
    assert calls == [{"max_tokens": 2, "temperature": 0.8, **settings}]


def test_json_with_logprobs(run, engine):
    status, out, err = run(*COUNTING, "--max-tokens", 2, "--json", "--logprobs", 2)
    result = json.loads(out)
    assert (status, err, result["text"], result["finish_reason"]) == (0, "", " 5", "length")
    expected = lk.generate(engine, COUNTING[0], temperature=0, max_tokens=2, logprobs=2).logprobs[1]
    last = result["logprobs"][1]
    assert (last["token"], last["text"], last["rank"]) == (result["tokens"][1], "5", 1)
    assert [each["token"] for each in last["top"]] == list(expected.top_ids)
    assert last["logprob"] == last["top"][0]["logprob"] == pytest.approx(expected.logprob)
    _, out, _ = run(*COUNTING, "--max-tokens=1", "--json", "--logprobs=2", "--final-logprobs")
    assert "Infinity" not in out


def test_grammars_and_schemas(run, tmp_path):
    for flag, source in {"--grammar": 'root ::= "12"', "--json-schema": '{"const": 12}'}.items():
        (tmp_path / "form").write_bytes(f"\ufeff{source}\r\n\r\n".encode())
        assert run(*COUNTING, flag, source) == (0, "12\n", "")
        assert run(*COUNTING, f"{flag}-file", tmp_path / "form") == (0, "12\n", "")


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
        (["hi", "-m", "a.gguf", "-m", "b.gguf", "--weights", "1"], 1, "one value per model"),
        (["hi", "-m", "absent.gguf", "--weights", "1"], 1, "more than one --model"),
        (["hi", "-m", "absent.gguf", "--guidance", "2"], 1, "--negative-prompt"),
        (["hi", "--weights", "0.7;0.3"], 2, "0.7,0.3"),
        (["hi", "--logprobs", "1", "-m", "absent.gguf"], 1, "--json"),
        (["hi", "--order", "top-k", "-m", "absent.gguf"], 1, "top-k"),
        (["hi", "--grammar-file", "absent.gbnf"], 1, "absent.gbnf"),
        (["hi", "--grammar", "root ::= ("], 1, "invalid grammar: expecting"),
        (["hi", "--grammar", "x", "--json-schema", "{}"], 2, "--grammar"),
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
    for setting in SCALARS:
        assert f"--{setting.name.replace('_', '-')}" in result.stdout.decode()
    assert b"logitkit.cli.models" in result.stderr
    assert not re.search(rb" (llama_cpp|gguf|huggingface_hub|torch|fastapi)", result.stderr)


def test_a_draft_turns_on_invariance_and_says_so(run, tiny_gguf):
    flags = ["-m", tiny_gguf, "--max-tokens", 9, "--draft", "lookup", "--json", "--stats"]
    status, out, err = run("hi", "--raw", *flags)
    assert status == 0
    assert json.loads(out)["drafting"]["identical"] == ("is not invariant: its" not in err)
    assert "--draft turns on --invariant" in err
    assert "tokens a target call" in err


def test_a_model_drafts_without_invariance(run, smol_gguf):
    flags = ["--draft", smol_gguf, "--draft-length", 2, "--no-invariant", "--json"]
    _, out, err = run(*COUNTING, "--max-tokens", 6, *flags)
    drafting = json.loads(out)["drafting"]
    assert (drafting["identical"], drafting["tokens_per_call"]) == (False, 3)
    assert "may differ" in err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--draft-length 2", "need --draft"),
        ("--draft lookup --beams 2", "does not apply to --beams"),
        ("--draft lookup --kv-type f16", "q8_0 or bf16"),
        ("--draft lookup --draft-rule ratio --json --logprobs 1", "takes no logprobs"),
    ],
)
def test_bad_draft_flags_need_no_model(run, flags, message):
    status, out, err = run("Hello", "-m", "./absent.gguf", *flags.split())
    assert (status, out) == (1, "")
    assert message in err


def test_the_colored_answer_ends_before_a_stop_string(run):
    ask = ["Hello", "--regex", "A fruit is sweet", "--stop", "t is"]
    assert re.sub("\x1b\\[[0-9;]+m", "", run(*ask, "--color")[1]).strip() == "A frui"


@pytest.mark.parametrize("form", [[], ["--regex", 'The answer is "[a-z]{3,9}"\\.']])
def test_views_show_the_text_that_is_drawn_without_them(run, form):
    ask = ["Name a fruit.", "--seed", 3, "--max-tokens", 14, *form]
    drawn = json.loads(run(*ask, "--json")[1])
    status, out, _ = run(*ask, "--color", "--top", 2, "--explain")
    assert status == 0
    assert "\x1b[38;5;16" in out
    colored, listing, *tables = re.sub("\x1b\\[[0-9;]+m", "", out).strip().split("\n\n")
    assert colored == drawn["text"].strip()
    assert listing.split()[:5] == ["position", "nll", "rank", "token", "top"]
    assert len(listing.splitlines()) - 1 == len(tables) == len(drawn["tokens"])
    assert any("top_p=0.95" in table for table in tables)
    assert ("was forced" in out) == bool(form)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--explain", "--json"], "--explain does not apply to --json"),
        (["--color", "--beams", 2], "--color does not apply to --beams"),
        (["--top", 0], "--top must"),
        (["--top", 100_000], "--top must be from 1 to 49152"),
    ],
)
def test_views_that_cannot_be_shown(run, arguments, message):
    status, _, error = run("Hello", *arguments)
    assert status
    assert message in error
