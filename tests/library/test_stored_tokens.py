"""The table that the C tests run on every target is what the reference gives.

A case is two lines: `kind width grain setting=value ...`, and then its tokens. Logits are multiples
of 1 / grain, so with a grain of 8 every dtype holds them. Add cases, but never change one.
"""

import json
from pathlib import Path

import numpy as np
import pytest

from logitkit import reference

LINES = (Path(__file__).parents[1] / "c" / "stored_tokens.txt").read_text().splitlines()
STEPS, SEED, PROMPT = 24, 0xFEDCBA9876543210, [0, 5, 9, 0, 5]


def reference_tokens(case):
    kind, width, grain, *pairs = case.split()
    settings = {name: json.loads(value) for name, value in (pair.split("=") for pair in pairs)}
    place = np.arange(int(width)) * 7919 % 100003 * float(width) / 100003
    row = np.floor((400 / (place + 40) - place / 16384) * int(grain)) / int(grain)
    if kind == "sampler":
        sampler = reference.Sampler(SEED, **settings)
        sampler.reset(PROMPT)
        return [sampler.sample(row) for _ in range(STEPS)]
    noises = {
        "seed": lambda step: {"seed": SEED, "step": step, "sequence": 3},
        "uniform": lambda step: {"draw": (step + 0.37) / STEPS},
    }
    return [int(reference.sample(row, **noises[kind](step), **settings)) for step in range(STEPS)]


@pytest.mark.parametrize(("case", "tokens"), list(zip(LINES[::2], LINES[1::2], strict=True)))
def test_the_table_is_the_references(case, tokens):
    assert reference_tokens(case) == list(map(int, tokens.split()))
