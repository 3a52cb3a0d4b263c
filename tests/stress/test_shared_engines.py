"""Engines that another thread uses or closes, and forks meanwhile."""

import multiprocessing
import threading
import time
from functools import partial

import numpy as np
import pytest
import torch
from stress.racing import meanwhile, race, tolerating
from support.tiny_transformers import make_model, make_tokenizer

import logitkit as lk
from logitkit import Feed

pytestmark = pytest.mark.model


@pytest.fixture(params=["llama.cpp", "transformers", "fusion"])
def load(request, tiny_gguf):
    def build(kind):
        if kind == "transformers":
            return lk.load(make_model(), tokenizer=make_tokenizer(), n_ctx=256)
        if kind == "fusion":
            return lk.fuse([build("llama.cpp"), build("llama.cpp")])
        return lk.load(tiny_gguf, n_ctx=256, n_threads=1)

    return partial(build, request.param)


def in_child(function):
    """What it returns in a forked process, or the error that it raises there, as text."""
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe()

    def run():
        torch.set_num_threads(1)  # torch's own threads do not survive a fork.
        try:
            writer.send(function())
        except (ValueError, RuntimeError) as error:
            writer.send(str(error))

    (child := context.Process(target=run)).start()
    try:
        assert reader.poll(60), "the child hangs, or has crashed"
        return reader.recv()
    finally:
        child.kill()
        child.join()


def text(engine):
    return lk.generate(engine, "hi", max_tokens=4, seed=1).tokens


def test_close_while_other_threads_use_it(load, restless):
    def use(engine, sequence, lent):
        engine.truncate(sequence, 0)
        lent.append(rows := engine.feed([Feed(sequence, engine.tokenize("hi a"))]))
        engine.fork(sequence, sequence + 2)
        assert 0 <= lk.sample(rows[0]) < engine.vocab_size

    for _ in range(8):
        engine, lent = load(), []
        users = [partial(use, engine, sequence, lent) for sequence in range(2)]
        with meanwhile(*(tolerating(user, ValueError, "closed") for user in users)):
            time.sleep(0.02)
            engine.close()
        for rows in lent:
            with pytest.raises(ValueError, match="expired"):
                lk.argmax(rows)


def test_threads_that_share_a_grammar(tiny_gguf, restless):
    engine = lk.load(tiny_gguf)
    grammar = engine.grammar('root ::= ("a" | "a" "a" | [a-z])*')
    token = engine.tokenize("z")[-1]

    def ask():
        assert grammar.allowed(None)[token]

    calls = [ask, partial(grammar.accept, token)] * 2
    race(*(tolerating(call, RuntimeError, "in use") for call in calls), seconds=1)


def test_an_idle_engine_works_in_a_child(load):
    engine = load()
    assert text(engine) == in_child(partial(text, engine))


def test_llama_cpps_threads_start_anew_in_a_child(tiny_gguf):
    engine = lk.load(tiny_gguf, n_threads=2)
    assert text(engine) == in_child(partial(text, engine)) == text(engine)


def test_an_engine_is_closed_in_the_child_of_a_fork_during_a_feed(load):
    engine, inside, done = load(), threading.Event(), threading.Event()

    def slow_tokens():
        inside.set()
        done.wait()
        yield 5

    feeder = threading.Thread(target=engine.feed, args=([Feed(0, slow_tokens())],))
    feeder.start()
    try:
        inside.wait()
        assert "when this process forked" in in_child(partial(text, engine))
    finally:
        done.set()
        feeder.join()
    assert engine.tokens(0) == [5]


def test_a_fork_while_threads_tokenize_or_parse_grammars(load):
    engine = load()

    def work():
        if "transformers" not in repr(engine):
            engine.grammar('root ::= "a"{1000}')
        return len(engine.tokenize("hi a" * 500))

    with meanwhile(work):
        assert [in_child(work) for _ in range(5)] == [work()] * 5


def test_a_fork_while_a_thread_draws():
    sampler, row = lk.Sampler(1, typical_p=0.9), np.zeros(2**17, np.float32)
    draw = partial(sampler.sample, row)
    with meanwhile(draw):
        for _ in range(5):
            outcome = in_child(draw)
            assert "in use" in outcome if isinstance(outcome, str) else 0 <= outcome < len(row)
