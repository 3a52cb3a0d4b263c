"""Closed streams and full disks end a command with one line."""

import os
import subprocess
import sys

import pytest


def run(arguments, shell):
    """`shell` is a line of sh in which "$@" is the command."""
    command = ["sh", "-c", shell, "sh", sys.executable, "-m", "logitkit", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, timeout=120, env=os.environ)
    return done.returncode, done.stdout.decode(), done.stderr.decode()


@pytest.mark.parametrize("command", ["generate", "score"])
@pytest.mark.parametrize(
    ("shell", "cause"),
    [
        ('"$@" <&-', "standard input: it is closed"),
        ('echo hi a | "$@" >&-', "standard output: it is closed"),
        ('echo hi a | "$@" >/dev/full', "standard output: No space left"),
    ],
)
def test_a_stream_that_cannot_be_used(tiny_gguf, command, shell, cause):
    limit = ["--max-tokens=9", "--min-tokens=9"] if command == "generate" else []
    status, _, errors = run([command, "-", "-m", tiny_gguf, *limit], shell)
    (line,) = errors.splitlines()
    assert (status, cause in line) == (1, True)


def test_errors_do_not_reach_standard_output_when_standard_error_is_closed():
    assert run(["generate", "hi", "-m", "absent.gguf"], '"$@" 2>&-')[:2] == (1, "")


def test_a_conversion_that_does_not_fit(smol_folder, tmp_path):
    arguments = ["generate", "hi", "-m", smol_folder, "--cache-dir", tmp_path]
    status, _, errors = run(arguments, 'ulimit -f 20000; "$@"')
    assert (status, errors.count("\n")) == (1, 1)
    assert f"to {tmp_path}: " in errors
    assert "space" in errors or "too large" in errors
    assert not list(tmp_path.glob("*.gguf")) + list(tmp_path.glob("*.partial"))


def test_another_librarys_flag_gets_ours():
    assert "did you mean --max-tokens?" in run(["generate", "hi", "--max-new-tokens=3"], '"$@"')[2]
