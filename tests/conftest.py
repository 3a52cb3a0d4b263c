"""Models for all tests, and the `model` marker. Libraries are imported inside the fixtures."""

import itertools
import os
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

# Spinning OpenMP threads make the model tests ten times slower on a machine with other work.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")


# Tests that use one of these, or lie in one of those folders, get the `model` marker.
MODEL_FIXTURES = {"smol_repo", "tiny_gguf", "torch"}
MODEL_FOLDERS = {
    "cli",
    "constraints",
    "distributed",
    "engines",
    "external",
    "gpu",
    "integrations",
    "server",
}
TESTS = Path(__file__).parent


def is_quick(config):
    return "not model" in config.getoption("markexpr")


def in_model_folder(path):
    return any(path.is_relative_to(TESTS / name) for name in MODEL_FOLDERS)


def pytest_ignore_collect(collection_path, config):
    """Importing a module of model tests would load torch or llama.cpp, which may be missing."""
    path = collection_path
    if is_quick(config) and (
        in_model_folder(path)
        or (path.match("test_*.py") and "pytestmark = pytest.mark.model" in path.read_text("utf-8"))
    ):
        return True
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if in_model_folder(item.path) or MODEL_FIXTURES.intersection(item.fixturenames):
            item.add_marker("model")


def pytest_configure(config):
    """A shell's background job inherits an ignored SIGINT, and so would the commands under test."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if is_quick(config):
        os.environ["LOGITKIT_QUICK"] = "1"


@pytest.fixture(scope="session")
def torch():
    """For a few tests in a module that otherwise needs only NumPy."""
    import torch

    return torch


@pytest.fixture(scope="session")
def smol_repo(tmp_path_factory):
    """The real model's name. It is converted anew in each run, away from the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOGITKIT_CACHE", str(tmp_path_factory.mktemp("conversions")))
        yield "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="session")
def smol_gguf(smol_repo):
    """The path of its Q8_0 conversion."""
    from logitkit.engines.llama_cpp.source import SourceOptions, find_gguf

    return find_gguf(smol_repo, SourceOptions(None, None, None, None))


@pytest.fixture(scope="session")
def smol_folder(smol_repo, smol_gguf):
    """Its safetensors, config and tokenizer."""
    from logitkit.engines.hub import Repo

    return Repo(smol_repo).fetch("config.json").parent


@pytest.fixture(scope="session")
def shared_engine(smol_gguf):
    from logitkit.engines.loading import load

    with closing(load(smol_gguf, n_ctx=1024)) as loaded:
        yield loaded


@pytest.fixture
def engine(shared_engine):
    """The real model, with an empty cache."""
    for sequence in range(shared_engine.max_sequences):
        shared_engine.truncate(sequence, 0)
    return shared_engine


@pytest.fixture(scope="session")
def transformers_engine(smol_repo):
    """The real model in float32. Its cache holds what the last test left."""
    from logitkit.engines.loading import load

    with closing(load(smol_repo, engine="transformers", n_ctx=1024)) as loaded:
        yield loaded


@pytest.fixture(scope="session")
def tiny_gguf(tmp_path_factory):
    """Random weights under a SentencePiece vocabulary."""
    from support.tiny_gguf import write_llama

    return write_llama(tmp_path_factory.mktemp("tiny") / "tiny.gguf")


@pytest.fixture
def ctrl_c_in_decode(monkeypatch):
    """Call it with n, and SIGINT arrives during the n-th call of `llama_decode` from now."""
    import llama_cpp

    def arm(n):
        calls, decode = itertools.count(1), llama_cpp.llama_decode

        def interrupted(*arguments):
            if next(calls) == n:
                signal.raise_signal(signal.SIGINT)
            return decode(*arguments)

        monkeypatch.setattr(llama_cpp, "llama_decode", interrupted)

    return arm


@pytest.fixture(scope="session")
def python():
    """Runs a new interpreter with these arguments and extra environment variables."""

    def run(*arguments, input=b"", **variables):
        return subprocess.run(
            [sys.executable, *map(str, arguments)],
            input=input,
            env=os.environ | {name: str(value) for name, value in variables.items()},
            capture_output=True,
            timeout=120,
        )

    return run
