"""`logitkit score`."""

import io
import json
import math
import re
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from support.tiny_gguf import write_mamba

import logitkit as lk
from logitkit.cli import main

TEXT = "hi there\n\na café"
GOOD = b'{"text": "hi there"}\n'


@pytest.fixture
def run(tiny_gguf, capfd, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, stdin=b"", model=tiny_gguf):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        capfd.readouterr()
        try:
            status = main(["score", "-m", *map(str, [model, *arguments])])
        except SystemExit as error:
            status = error.code
        return status, *capfd.readouterr()

    return run


@pytest.fixture(scope="module")
def tiny(tiny_gguf):
    with closing(lk.load(tiny_gguf)) as engine:
        yield engine


def parse(out):
    return [json.loads(line, parse_constant=pytest.fail) for line in out.splitlines()]


def test_the_default_model_as_a_process(python, engine):
    text = "The capital of France is Paris."
    result = python("-m", "logitkit", "score", input=text.encode(), HF_HUB_OFFLINE=1)
    assert (result.returncode, result.stderr) == (0, b"")
    heading, row = (line.split() for line in result.stdout.decode().splitlines())
    cells, expected = dict(zip(heading, row, strict=False)), lk.score(engine, text)
    assert cells["tokens"] == "6"
    assert cells["perplexity"] == f"{expected.perplexity:.4f}"
    assert cells["+/-"] == f"{expected.perplexity_error:.4f}"
    assert cells["bits/byte"] == f"{expected.bits_per_byte:.4f}"


def test_json_has_the_librarys_values(run, tiny):
    options = ["--json", "--top", 2, "--context", "so", "--window", 8, "--stride", 3]
    (found,) = parse(run(*options, stdin=TEXT.encode())[1])
    expected = lk.score(tiny, TEXT, "so", 2, window=8, stride=3)
    for name in ("logprob", "perplexity", "perplexity_error", "bits_per_byte", "byte_count"):
        assert found[name] == getattr(expected, name)
    assert (found["window"], found["stride"]) == (8, 3)
    assert found["top1_accuracy"] == np.mean(expected.ranks == 1)
    tokens = found["tokens"]
    assert [each["nll"] for each in tokens] == expected.nll.tolist()
    assert [each["rank"] for each in tokens] == expected.ranks.tolist()
    assert [each["greedy"]["token"] for each in tokens] == expected.greedy.tolist()
    assert [[best["token"] for best in each["top"]] for each in tokens] == expected.top_ids.tolist()
    assert "window 8, stride 3" in run(*options[1:], stdin=TEXT.encode())[1]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_files_as_people_save_them(run, tiny, encoding, newline):
    line = json.dumps({"text": TEXT}, ensure_ascii=False)
    Path("a.txt").write_text(TEXT + "\n\n", encoding, newline=newline)
    Path("b.JSONL").write_text(f"\n{line}\n \n{json.dumps(TEXT)}", encoding, newline=newline)
    status, out, err = run("a.txt", "b.JSONL", "-", "--json", stdin=Path("a.txt").read_bytes())
    assert (status, err) == (0, "")
    assert [each["logprob"] for each in parse(out)] == [lk.score(tiny, TEXT).logprob] * 4
    assert [each["line"] for each in parse(out)] == [None, 2, 4, None]


def test_lines_with_contexts_and_their_total(run, tiny):
    chat = [{"role": "user", "content": "hi"}]
    cases = [(" a", "hi there"), (" b c", "hi there"), ("yes", chat), ("alone", None)]
    lines = (json.dumps({"id": i, "body": t, "context": c}) for i, (t, c) in enumerate(cases))
    options = ["--format", "jsonl", "--field", "body"]
    stdin = "\n".join(lines).encode()
    expected = [lk.score(tiny, *case) for case in cases]
    found = parse(run(*options, "--json", stdin=stdin)[1])
    assert [(each["id"], each["logprob"]) for each in found] == [
        (index, pytest.approx(each.logprob)) for index, each in enumerate(expected)
    ]
    (total,) = parse(run(*options, "--json", "--total", stdin=stdin)[1])
    nll = np.concatenate([each.nll for each in expected])
    assert (total["text_count"], total["token_count"], total["complete"]) == (4, len(nll), True)
    assert total["perplexity"] == pytest.approx(math.exp(nll.mean()))
    last = run(*options, stdin=stdin)[1].splitlines()[-1].split()
    assert (last[0], last[1], last[-1]) == (str(len(nll)), f"{-nll.sum():.3f}", "total")
    assert "--context gives another" in run(*options, "--context", "a", stdin=stdin)[2]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "a', "not JSON: Unterminated string"),
        (b"{", "whole on one line"),
        (b'"caf\xe9"', "not UTF-8"),
        (b'{"body": "a"}', 'no "text"'),
        (b'{"text": null}', '"text" must be a string'),
        (b'{"text": ""}', "empty"),
        (b'{"text": "\\ud800"}', "surrogates"),
        (b'{"text": "a", "context": 1}', '"context" must be'),
        (b'{"text": "a", "context": [{"role": 1}]}', "role"),
        (b"[1]", "expected a string"),
        pytest.param(b"[" * 100_000, "recursion", id="deep"),
    ],
)
def test_a_bad_line_is_named_and_the_others_are_scored(run, line, message):
    Path("a.jsonl").write_bytes(GOOD + line + b"\n" + GOOD)
    status, out, err = run("a.jsonl", "--json")
    assert (status, [each["line"] for each in parse(out)]) == (1, [1, 3])
    assert re.fullmatch(f"logitkit: error: a.jsonl, line 2.*{message}.*\n", err)
    assert parse(run("a.jsonl", "--json", "--total")[1])[0]["complete"] is False


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("b.txt", None, "No such file"),
        (".", None, "Is a directory"),
        ("b.txt", b"", "empty"),
        ("b.jsonl", b"\n", "empty"),
        ("b.txt", b"caf\xe9", "not UTF-8"),
        ("b.txt", "hi".encode("utf-16-le"), "NUL"),
        pytest.param("b.jsonl", b" " * (2**24 + 1), "line 1 has over", id="long"),
    ],
)
def test_a_bad_file_is_named_and_the_others_are_scored(run, name, data, message):
    Path("a.jsonl").write_bytes(GOOD)
    if data is not None:
        Path(name).write_bytes(data)
    status, out, err = run("a.jsonl", name, "a.jsonl", "--json")
    assert (status, len(parse(out))) == (1, 2)
    assert re.fullmatch(f"logitkit: error: .*{name}.*{message}.*\n", err)


def test_one_token_and_bad_models(run, smol_gguf, tiny_gguf):
    assert "one token" in run(stdin=b"Hi\n", model=smol_gguf)[2]
    Path("cut.gguf").write_bytes(tiny_gguf.read_bytes()[:-999])
    for model in ("cut.gguf", "missing.gguf"):
        status, out, err = run(stdin=b"hi", model=model)
        assert (status, out, err.count("\n")) == (1, "", 1)
        assert model in err
    assert "cannot be compared: token 0" in run("--against", smol_gguf, stdin=b"hi")[2]


@pytest.mark.parametrize(
    "options",
    [
        ["--top", "-1"],
        ["--window", "1"],
        ["--field", "body"],
        ["--total", "--tokens"],
        ["--json", "--color"],
        ["--against-file", "a.gguf"],
        ["--chunking", "llama.cpp", "--stride", "8"],
        ["--chunking", "llama.cpp", "--context", "a"],
        ["-", "-"],
    ],
)
def test_bad_options_are_refused_before_a_model_is_loaded(run, options):
    status, out, err = run(*options, stdin=b"hi", model="missing.gguf")
    assert (bool(status), out, err.count("\n")) == (True, "", 1)
    assert "missing.gguf" not in err


@pytest.mark.parametrize("options", [["--color", "--top", 290], ["--json", "--tokens"]])
def test_a_file_cannot_command_the_terminal(run, options):
    nasty = "a\x1b]0;b\x07\x9b2J\r\x7f\u202e"
    name = "\x1b[2J.jsonl"
    Path(name).write_text(json.dumps({"text": nasty, "id": nasty}) + "\n{")
    _, out, err = run(name, "--progress", *options)
    plain = re.sub(r"\x1b\[(0|38;5;16;48;5;\d+)m", "", out)
    assert (plain + err.replace("\r", "")).replace("\n", "").isprintable()
    assert re.search(r"\\x1b\[2J.jsonl, line 1: +0%", err)


def test_color_follows_surprise_and_keeps_the_text(run, smol_gguf):
    text = "The capital of France is Paris. Zebra 語"
    shown = run("--color", stdin=text.encode(), model=smol_gguf)[1].splitlines()[0]
    assert re.sub(r"\x1b.*?m", "", shown) == text
    assert " Paris.\x1b[38;5;16;48;5;203m Z" in shown


def test_against(run, tiny, tiny_gguf):
    other = write_mamba(Path("other.gguf"))
    with closing(lk.load(other)) as reference:
        expected = lk.score(tiny, TEXT, window=12, against=reference).comparison
    options = ["--n-ctx", 12, "--against", other]
    (found,) = parse(run(*options, "--json", "--tokens", stdin=TEXT.encode())[1])
    for name in ("mean_kl", "mean_kl_error", "top1_agreement"):
        assert found[name] == pytest.approx(getattr(expected, name), rel=1e-4)
    assert found["reference_perplexity"] == pytest.approx(expected.reference.perplexity, rel=1e-4)
    assert [each["kl"] for each in found["tokens"]] == pytest.approx(expected.kl, rel=1e-4)
    assert f"{found['mean_kl']:.6f}" in run(*options, stdin=TEXT.encode())[1]

    own_file = ["--file", tiny_gguf.name, "--against", ".", "--against-file", other, "--n-ctx", 12]
    out = run(*own_file, "--json", stdin=TEXT.encode(), model=tiny_gguf.parent)[1]
    assert parse(out)[0]["mean_kl"] == found["mean_kl"]


def test_a_token_that_a_fusion_rules_out(run):
    options = ["-m", write_mamba(Path("other.gguf")), "--weights=2,-1", "--top", 290]
    (found,) = parse(run(*options, "--json", stdin=TEXT.encode())[1])
    assert found["perplexity"] is None
    assert (None, -1) in [(each["nll"], each["rank"]) for each in found["tokens"]]
    assert run(*options, "--color", stdin=TEXT.encode())[1].split()[-7:-4] == ["-inf", "inf", "-"]


def test_llama_cpps_chunking_takes_n_ctx_and_drops_the_last_newline(run):
    out = run(
        "--chunking", "llama.cpp", "--n-ctx", 8, "--json", stdin=b" ".join([b"a"] * 22) + b"\n"
    )[1]
    assert [parse(out)[0][name] for name in ("window", "token_count")] == [8, 2 * 3]


def test_ctrl_c_delivers_what_was_computed(run, ctrl_c_in_decode):
    long = {"context": "hi", "text": " a" * 63}
    Path("a.jsonl").write_bytes(GOOD + json.dumps(long).encode())
    ctrl_c_in_decode(4)
    status, out, err = run("a.jsonl", "--json", "--n-batch", 16)
    assert (status, err) == (130, "")
    assert [(each["token_count"], each["complete"]) for each in parse(out)] == [
        (7, True),
        (31, False),
    ]
