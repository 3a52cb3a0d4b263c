"""Whole `lk.sample` and `lk.argmax` calls."""

import itertools

import ml_dtypes
import numpy as np
import peers
import pytest
from features import CHAINS, argmax, draws, sample
from rows import rows_of
from workbench import DEFAULT, WIDTHS, fresh, wide_goals

import logitkit as lk

GOALS = {"default": 12, "temperature": 80, "top_p": 100}
CUTS = {
    "k40": {"top_k": 40},
    "k1000": {"top_k": 1000},
    "k5000": {"top_k": 5000},
    "k50000": {"top_k": 50_000},
    "k50000,p0.9": {"top_k": 50_000, "top_p": 0.9},
    "p0.95": {"top_p": 0.95},
    "p0.5": {"top_p": 0.5},
    "p0.001": {"top_p": 0.001},
    "min_p0.05": {"min_p": 0.05},
    "default": DEFAULT,
}


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("chain", CHAINS)
def test_sample(race, chain, width):
    x, refreshes = fresh("real", width)
    others = {
        "read": peers.plain_read(x),
        "transformers": peers.transformers_chain(x, **CHAINS[chain]),
    }
    goals = wide_goals(width, {"llama.cpp": GOALS[chain]}) | {"read": 1 / 2}
    race(sample(x, CHAINS[chain]) | others, refreshes, goals)


@pytest.mark.parametrize("width", WIDTHS)
def test_argmax(race, width):
    x, refreshes = fresh("real", width)
    others = {"read": peers.plain_read(x), "llama.cpp": peers.llama_chain(x, temperature=0)}
    race(argmax(x) | others, refreshes, wide_goals(width, {"numpy": 1, "read": 1 / 1.3}))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("chain", CHAINS)
def test_sample_a_tensor(race, chain, dtype):
    (x, refreshes), settings = fresh("real", 151_936, dtype), CHAINS[chain]
    contenders = {
        "logitkit": draws(peers.tensor_of(x), settings),
        "read": peers.plain_read(x),
        "transformers": peers.transformers_chain(x, **settings),
    }
    race(contenders, refreshes, {"read": 1 / 2})


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("kind", ["flat", "rising", "falling", "equal", "masked"])
def test_hostile_rows(race, kind, cut):
    x, refreshes = fresh(kind, 151_936)
    contenders = {"logitkit": draws(x, CUTS[cut]), "llama.cpp": peers.llama_chain(x, **CUTS[cut])}
    race(contenders, refreshes, {"llama.cpp": 3})


@pytest.mark.parametrize("call", ["argmax", "unseeded", "temperature", "top_p", "default"])
def test_64_logits(race, call):
    x, steps = rows_of("real", 49_152)[0, 1000:1064].copy(), itertools.count()
    ours = {
        "argmax": lambda: lk.argmax(x),
        "unseeded": lambda: lk.sample(x),
        "temperature": lambda: lk.sample(x, temperature=0.8, seed=1, step=next(steps)),
        "top_p": lambda: lk.sample(x, top_p=0.95, seed=1, step=next(steps)),
        "default": lambda: lk.sample(
            x, top_k=40, top_p=0.95, min_p=0.05, temperature=0.8, seed=1, step=next(steps)
        ),
    }
    contenders = {"logitkit": ours[call], "numpy.argmax": lambda: np.argmax(x)}
    race(contenders, goals={"numpy.argmax": 0.5}, repeat=5000)


@pytest.mark.parametrize("work", ["default", "top_p", "logsumexp"])
def test_64_rows_on_2_threads(race, work):
    x = np.resize(rows_of("real", 151_936), (64, 151_936))
    call = draws(x, CHAINS[work]) if work in CHAINS else lambda: lk.logsumexp(x)

    def on_threads(count):
        return lambda: (lk.set_num_threads(count), call())

    contenders = {"logitkit": on_threads(2), "1 thread": on_threads(1), "read": peers.plain_read(x)}
    race(contenders, goals={"1 thread": 1.7}, repeat=10)
