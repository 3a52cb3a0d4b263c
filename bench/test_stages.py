"""`Sampler.sample` beside llama.cpp's chain with the same settings."""

import functools
import itertools

import llama_cpp as lc
import numpy as np
import peers
import pytest
from rows import rows_of
from workbench import DEFAULT, fresh

import logitkit as lk

PENALTIES = {"repetition_penalty": 1.1, "frequency_penalty": 0.1, "presence_penalty": 0.1}
STAGES = {
    "penalties": PENALTIES,
    "dry": {"dry_multiplier": 0.8},
    "xtc": {"xtc_probability": 0.5},
    "typical": {"typical_p": 0.9},
    "n_sigma": {"top_n_sigma": 2.0},
    "min_keep": {"top_p": 0.9, "min_keep": 5},
    "dynatemp": {"dynatemp_range": 0.5},
    "mirostat_1": {"mirostat": 1},
    "mirostat_2": {"mirostat": 2},
    "adaptive": {"adaptive_target": 0.5},
}


def history(length):
    """Zipf's law, and a fifth of it copied from earlier, as in text."""
    rng = np.random.default_rng(0)
    tokens = np.minimum(rng.zipf(1.2, length), 30_000) * 7 % 32_000
    for start in range(50, length - 10, 50):
        source = rng.integers(start - 10)
        tokens[start : start + 10] = tokens[source : source + 10]
    return tokens.tolist()


def started(prompt, preset="llama.cpp", **settings):
    sampler = lk.Sampler(1, preset, **settings)
    sampler.reset(prompt)
    return sampler


def against_llama_cpp(race, width, settings, goal):
    (x, refreshes), prompt = fresh("real", width), history(500)
    chain = peers.LlamaChain(x, peers.llama_stages(len(x), **settings))
    for token in prompt:
        lc.llama_sampler_accept(chain.sampler, token)
    draw = functools.partial(started(prompt, **settings).sample, x)
    race(
        {"logitkit": draw, "read": peers.plain_read(x), "llama.cpp": chain},
        refreshes,
        {"llama.cpp": goal},
    )


@pytest.mark.parametrize("width", [128_256, 151_936, 250_002])
@pytest.mark.parametrize(("stage", "goal"), [("penalties", 25), ("dry", 12), ("xtc", 12)])
def test_default_chain_with(race, stage, goal, width):
    against_llama_cpp(race, width, DEFAULT | STAGES[stage], goal)


@pytest.mark.parametrize("top_k", [40, 0])
@pytest.mark.parametrize("stage", STAGES)
def test_stage(race, stage, top_k):
    goal = 25 if stage == "mirostat_2" and not top_k else 5
    against_llama_cpp(race, 151_936, {"top_k": top_k, **STAGES[stage]}, goal)


@pytest.mark.parametrize("stage", ["top_h", "epsilon_cutoff", "eta_cutoff"])
def test_stage_of_transformers(race, stage):
    x, refreshes = fresh("real", 151_936)
    settings = {stage: 0.4 if stage == "top_h" else 3e-4}
    contenders = {
        "logitkit": functools.partial(started([], "transformers", **settings).sample, x),
        "read": peers.plain_read(x),
        "transformers": peers.transformers_chain(x, **settings),
    }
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
