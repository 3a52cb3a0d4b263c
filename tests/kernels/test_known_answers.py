"""Stored seeds keep their tokens."""

import json
from pathlib import Path

import numpy as np
import pytest

import logitkit as lk
from logitkit import kernels, reference

VECTORS = json.loads(Path(__file__).with_name("vectors.json").read_text())

# Published with Random123 (D. E. Shaw Research): counter, key, output.
PHILOX = [
    ((0, 0, 0, 0), (0, 0), (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
    ((0xFFFFFFFF,) * 4, (0xFFFFFFFF,) * 2, (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
    (
        (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344),
        (0xA4093822, 0x299F31D0),
        (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1),
    ),
]


@pytest.mark.parametrize(("counter", "key", "output"), PHILOX)
def test_philox(counter, key, output):
    assert tuple(reference.philox(counter, key[0] | key[1] << 32)[:, 0]) == output


@pytest.mark.parametrize("case", VECTORS["noise"])
def test_noise(case):
    found = reference.exponentials(case["ids"], case["seed"], case["step"], case["sequence"])
    np.testing.assert_allclose(found, case["E"], rtol=1e-14)


@pytest.mark.parametrize("fold", [kernels.fold_prompt, reference.fold_prompt])
def test_prompt_fold(fold):
    assert fold(VECTORS["fold"]["seed"], VECTORS["fold"]["prompt"]) == VECTORS["fold"]["gives"]


def check_draws(sample, dtype):
    for case in VECTORS["draws"]:
        row = (np.arange(case["vocab"]) * 7919 % 1009 / 64 - 8).astype(dtype)
        rows = np.broadcast_to(row, (8, len(row)))
        tokens = sample(rows, seed=1234, sequence=3, step=range(8), **case["settings"])
        assert tokens.tolist() == case["tokens"], case


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.float64])
def test_draws(isa, dtype):
    check_draws(lk.sample, dtype)


def test_reference_draws():
    check_draws(reference.sample, np.float32)
