"""Scoring against the bare decode: the same batch, with a row for every token and none read."""

from contextlib import closing

import llama_cpp
import pytest
from rows import CAUSAL_MODEL

import logitkit as lk

STORY = "Once upon a time, in a village by the sea, there lived a keeper of 3 lamps. "


@pytest.fixture(scope="module")
def engine():
    with closing(lk.load(CAUSAL_MODEL, n_ctx=256, n_threads=1)) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def llm(engine):
    options = {"n_threads": 1, "n_threads_batch": 1, "logits_all": True, "verbose": False}
    with closing(llama_cpp.Llama(str(engine.path), n_ctx=256, **options)) as loaded:
        yield loaded


@pytest.mark.parametrize("top", [0, 5])
def test_score(race, benchmark, engine, llm, top):
    text = STORY * (1 if benchmark.disabled else 6)
    llm._batch.set_batch(engine.tokenize(text), n_past=0, logits_all=True)

    def decode():
        llm._ctx.kv_cache_seq_rm(-1, 0, -1)
        llm._ctx.decode(llm._batch)

    contenders = {"logitkit": lambda: lk.score(engine, text, top=top), "decode": decode}
    race(contenders, goals={"decode": 1 / 1.1})
