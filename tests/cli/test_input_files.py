"""`logitkit generate --input`."""

import json
import os
import signal
import subprocess
import sys
import time
from itertools import islice
from pathlib import Path

import pytest
from support.tiny_gguf import write_llama

import logitkit as lk
from logitkit.cli import main
from logitkit.cli.generate.results_file import ResultsFile
from logitkit.cli.inputs import read_json_lines
from logitkit.decoding.sampling import LLAMA_CPP_DEFAULTS

OPTIONS = ["--seed", "1", "--max-tokens", "6", "--kv-type", "f32"]


@pytest.fixture
def run(tiny_gguf, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)

    def run(lines, *flags, output="out.jsonl"):
        data = lines if isinstance(lines, bytes) else "\n".join(map(json.dumps, lines)).encode()
        Path("in.jsonl").write_bytes(data)
        files = ["--input", "in.jsonl", *(["--output", output] if output else [])]
        try:
            status = main(["generate", "-m", str(tiny_gguf), *files, *OPTIONS, *flags])
        except SystemExit as error:
            status = error.code
        return status, *capfd.readouterr()

    return run


def results(path="out.jsonl"):
    return sorted(
        map(json.loads, Path(path).read_text().splitlines()), key=lambda each: each["line"]
    )


def test_each_form_of_line_gives_the_librarys_result(run, tiny_gguf):
    chat = [{"role": "user", "content": "hi"}]
    lines = ["hi", {"id": "b", "messages": chat, "seed": 2}, {"prompt": [5, 6], "n": 2}]
    lines.append({"prompt": "hi", "choices": ["a", "b"], "logit_bias": {"7": 1}, "logprobs": 1})
    assert run(lines) == (0, "", "")
    engine = lk.load(tiny_gguf, kv_type="f32")
    requests = [chat, lk.Request(chat, seed=2), lk.Request([5, 6], n=2)]
    first, second, third = lk.generate(engine, requests, seed=1, max_tokens=6, **LLAMA_CPP_DEFAULTS)
    found = results()
    assert [(each["line"], each["id"], each["error"]) for each in found] == [
        (1, None, None),
        (2, "b", None),
        (3, None, None),
        (4, None, None),
    ]
    assert [each["tokens"] for each in found[:2]] == [first.tokens, second.tokens]
    assert [each["tokens"] for each in found[2]["samples"]] == [each.tokens for each in third]
    assert found[3]["text"] in "ab"
    assert len(found[3]["logprobs"][0]["top"]) == 1


def test_a_data_set_to_standard_output(run):
    status, out, _ = run([{"question": "hi", "answer": "a"}], "--field", "question", output=None)
    assert (status, len(json.loads(out)["tokens"])) == (0, 6)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"{", "not JSON"),
        (b'"caf\xe9"', "not UTF-8"),
        (b'""', "empty"),
        (b"7", "expected a string"),
        (b'{"question": "a"}', "--field"),
        (b'{"prompt": 7}', "must be a text"),
        (b'{"prompt": "a", "temprature": 1}', "did you mean temperature"),
        (b'{"prompt": "a", "top_p": 7}', "top_p"),
        (b'{"prompt": "a", "regex": "(a|b){40}"}', "incomplete"),
        (json.dumps("a " * 9000).encode(), "no room"),
        (b"a" * (2**24 + 1), "over 16777216 bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_fails_alone_and_only_once(run, line, message):
    data = b'\xef\xbb\xbf"hi"\r\n\r\n' + line + b'\r\n"a"\r\n'
    status, _, errors = run(data)
    assert (status, "in.jsonl, line 3" in errors) == (1, True)
    first, failed, last = results()
    assert message in failed["error"]
    assert [(each["line"], len(each["tokens"])) for each in (first, last)] == [(1, 6), (4, 6)]
    assert run(data)[0] == 1
    assert results() == [first, failed, last]


def test_a_file_that_is_cut_anywhere_is_completed(run):
    lines = ["a", "b", "hi"]
    run(lines)
    whole, expected = Path("out.jsonl").read_bytes(), [each["tokens"] for each in results()]
    end = whole.index(b"\n")
    for cut in (0, 3, 20, end - 1, end, end + 1, end + 30, len(whole)):
        Path("out.jsonl").write_bytes(whole[:cut])
        assert run(lines)[0] == 0
        assert [each["tokens"] for each in results()] == expected


def test_other_files_and_other_runs_are_left_alone(run):
    run(["a", "b"])
    before = Path("out.jsonl").read_bytes()
    assert "line 2 that came from another request" in run(["a", "c"])[2]
    assert "other options" in run(["a", "b", "c"], "--top-k", "3")[2]
    assert run(["a", "b"], "--n-threads", "1")[0] == 0
    writer = ResultsFile(Path("out.jsonl"))
    assert "another run is writing" in run(["a", "b", "c"])[2]
    writer.close()
    assert Path("out.jsonl").read_bytes() == before
    assert "the file of --input" in run(["a"], output="in.jsonl")[2]
    Path("notes").write_text("mine")
    assert "is no result" in run(["a"], output="notes")[2]
    assert Path("notes").read_text() == "mine"


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--beams", "2"], "--beams does not apply"), (["--regex", "("], "invalid regex")],
)
def test_a_mistake_in_the_flags_writes_nothing(run, flags, message):
    status, _, errors = run(["a"], *flags)
    assert (status, message in errors, Path("out.jsonl").exists()) == (1, True, False)


def test_other_weights_under_the_same_name_are_noticed(run):
    flags = ["-m", "other.gguf", "--weights=1,1"]
    write_llama(path := Path("other.gguf"))
    assert run(["a"], *flags)[0] == 0
    path.write_bytes(path.read_bytes()[:-64] + bytes(64))
    assert "another model" in run(["a", "b"], *flags)[2]


def test_lines_that_come_together_are_read_together():
    reading, writing = os.pipe()
    with os.fdopen(reading, "rb") as source, os.fdopen(writing, "wb", buffering=0) as sink:
        sink.write(b"1\n2\n3")
        assert list(islice(read_json_lines(source, "a pipe"), 3)) == [(1, 1), (2, 2), None]


def command(model, *flags):
    return [sys.executable, "-m", "logitkit", *map(str, flags), "-m", str(model)]


def test_a_killed_run_loses_and_doubles_no_line(tiny_gguf, tmp_path):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("".join(f'"a {i}"\n' for i in range(1000)))
    arguments = command(tiny_gguf, "generate", "--input", source, "--output", output, *OPTIONS)
    with subprocess.Popen(arguments) as process:
        while process.poll() is None and not (output.exists() and output.stat().st_size):
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert 0 < output.read_bytes().count(b"\n") < 1000
    subprocess.run(arguments, check=True, timeout=120)
    assert [each["line"] for each in results(output)] == list(range(1, 1001))


@pytest.mark.parametrize(
    "flags", [["generate", "--input", "-", *OPTIONS], ["score", "--format", "jsonl", "--json"]]
)
def test_a_pipe_gets_each_answer_before_it_sends_more(tiny_gguf, flags):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(["timeout", "60", *command(tiny_gguf, *flags)], **pipes) as process:
        for number in (1, 2):
            process.stdin.write(b'"hi a b"\n')
            assert json.loads(process.stdout.readline())["line"] == number
