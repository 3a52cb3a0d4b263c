"""`Sampler.sample` beside llama.cpp's chain with the same settings."""

import functools
import itertools

import numpy as np
import peers
import pytest
from features import PENALTIES, STAGES, STAGES_OF_TRANSFORMERS, stage, started
from rows import rows_of
from workbench import DEFAULT, fresh, history

import logitkit as lk

# The most reads for a stage on a whole row.
READS = {"typical": 10, "dynatemp": 10, "mirostat_2": 10, "adaptive": 20}


def against_llama_cpp(race, width, settings, goal, reads=None):
    x, refreshes = fresh("real", width)
    goals = {"llama.cpp": goal} | ({"read": 1 / reads} if reads else {})
    race(stage(x, settings) | {"read": peers.plain_read(x)}, refreshes, goals)


@pytest.mark.parametrize("width", [128_256, 151_936, 250_002])
@pytest.mark.parametrize(("name", "goal"), [("penalties", 25), ("dry", 12), ("xtc", 12)])
def test_default_chain_with(race, name, goal, width):
    against_llama_cpp(race, width, DEFAULT | STAGES[name], goal)


@pytest.mark.parametrize("top_k", [40, 0])
@pytest.mark.parametrize("name", STAGES)
def test_stage(race, name, top_k):
    goal = 25 if name == "mirostat_2" and not top_k else 5
    against_llama_cpp(
        race, 151_936, {"top_k": top_k, **STAGES[name]}, goal, None if top_k else READS.get(name)
    )


@pytest.mark.parametrize("name", STAGES_OF_TRANSFORMERS)
def test_stage_of_transformers(race, name):
    x, refreshes = fresh("real", 151_936)
    contenders = stage(x, STAGES_OF_TRANSFORMERS[name]) | {"read": peers.plain_read(x)}
    race(contenders, refreshes, {"transformers": 5})


@pytest.mark.parametrize("final", [False, True])
def test_logprobs(race, final):
    x, refreshes = fresh("real", 151_936)
    sampler = started([], logprobs=5, final_logprobs=final, **DEFAULT)
    race({"logitkit": functools.partial(sampler.sample, x), "read": peers.plain_read(x)}, refreshes)


def test_overhead(race):
    """The goal is at most 1 us more than the stateless call."""
    (x, refreshes), steps, sampler = (
        fresh("real", 151_936),
        itertools.count(),
        started([], **DEFAULT),
    )
    contenders = {
        "logitkit": lambda: sampler.sample(x),
        "lk.sample": lambda: lk.sample(x, seed=1, step=next(steps), **DEFAULT),
    }
    race(contenders, refreshes, {"lk.sample": 0.87})


@pytest.mark.parametrize(
    "settings",
    [
        PENALTIES | {"penalty_window": 64},
        PENALTIES,
        {"dry_multiplier": 0.8},
        {"no_repeat_ngram_size": 3},
    ],
    ids=["penalties on 64", "penalties on all", "dry on all", "ngrams"],
)
def test_history_of_128k(race, settings):
    x, refreshes = fresh("real", 151_936)
    long, short = (started(history(n), None, **DEFAULT, **settings) for n in (131_072, 1024))
    race({"logitkit": lambda: long.sample(x), "history of 1k": lambda: short.sample(x)}, refreshes)


def test_batch_of_64(race):
    x = np.resize(rows_of("real", 151_936), (64, 151_936))
    samplers = [started(history(500), **DEFAULT, **PENALTIES) for _ in x]
    lk.set_num_threads(None)
    contenders = {
        "logitkit": lambda: lk.sample_batch(samplers, x),
        "one by one": lambda: [each.sample(row) for each, row in zip(samplers, x, strict=True)],
    }
    race(contenders, repeat=10)
