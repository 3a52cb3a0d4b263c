"""`logitkit score` against llama.cpp's `llama-perplexity`, which must be on the PATH."""

import json
import re
import shutil
import subprocess

import numpy as np
import pytest
from support.tiny_gguf import write_mamba

SENTENCES = [
    "The ferry left the harbour before dawn.",
    "Nobody on board had seen the island in winter.",
    "A café by the pier sold bread, rope and lamp oil.",
    "In 1912 a storm took the roof off the school.\n",
    "The keeper wrote the weather in a green book.",
    "Gulls followed the boats as far as the reef.",
    "Letters came twice a month, if the sea allowed.\n",
]
WINDOW = 64


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    order = np.random.default_rng(0).integers(len(SENTENCES), size=26)
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text(" ".join(SENTENCES[index] for index in order) + "\n", "utf-8")
    return path


@pytest.fixture
def smol_f32(smol_repo):
    from logitkit.engines.llama_cpp.source import SourceOptions, find_gguf

    return find_gguf(smol_repo, SourceOptions(None, None, "f32", None))


def theirs(model, text, *options):
    program = shutil.which("llama-perplexity")
    assert program, "llama-perplexity is not on the PATH; conda-forge's llama.cpp package has it"
    settings = f"-c {WINDOW} -b {WINDOW} -ctk f32 -ctv f32 -fa off".split()
    # It refuses a model that adds an EOS, as the tiny ones do.
    settings += ["--override-kv", "tokenizer.ggml.add_eos_token=bool:false"]
    command = [program, "-m", model, "-f", text, *settings, *options]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    return result.stdout + result.stderr


def ours(python, model, text, *options):
    settings = f"--chunking llama.cpp --n-ctx {WINDOW} --kv-type f32 --json".split()
    result = python("-m", "logitkit", "score", "-m", model, text, *settings, *options)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def figure(label, report):
    return [
        float(each) for each in re.search(rf"{label}\s*(\S+) (?:\+/-|±)\s*(\S+)", report).groups()
    ]


@pytest.mark.parametrize("model", ["smol_f32", "tiny_gguf"], ids=["without BOS", "with BOS"])
def test_perplexity_and_its_error(python, text, model, request):
    model = request.getfixturevalue(model)
    found = ours(python, model, text)
    assert [found["perplexity"], found["perplexity_error"]] == pytest.approx(
        figure("Final estimate: PPL =", theirs(model, text)), rel=1e-4
    )


def test_kl_divergence_and_agreement(python, text, tiny_gguf, tmp_path):
    model, saved = write_mamba(tmp_path / "model.gguf"), tmp_path / "reference.logits"
    theirs(tiny_gguf, text, "--kl-divergence-base", saved)
    report = theirs(model, text, "--kl-divergence-base", saved, "--kl-divergence")
    found = ours(python, model, text, "--against", tiny_gguf)
    assert [found["mean_kl"], found["mean_kl_error"]] == pytest.approx(
        figure("Mean +KLD:", report), rel=1e-3
    )
    assert 100 * found["top1_agreement"] == pytest.approx(
        figure("Same top p:", report)[0], abs=1e-3
    )
