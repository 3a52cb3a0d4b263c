"""The llama.cpp Engine: rows, sequences, and arguments that would abort llama.cpp."""

import signal
import threading

import llama_cpp
import numpy as np
import pytest
from hosts.tiny_gguf import write_mamba

import logitkit as lk
from logitkit import Feed
from logitkit.hosts import logits_view


def logits(engine, *feeds):
    return engine.feed(feeds).buffers[0].copy()


def alone(engine, tokens, outputs=1):
    """The same rows from a sequence that is filled from nothing."""
    spare = engine.max_sequences - 1
    rows = logits(engine, Feed(spare, tokens, outputs))
    engine.truncate(spare, 0)
    return rows


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.fixture
def tiny(tiny_gguf):
    return lk.load(tiny_gguf, n_ctx=256, n_batch=16, max_sequences=4, kv_type="f32")


@pytest.fixture
def recurrent(tmp_path):
    return lk.load(write_mamba(tmp_path / "mamba.gguf"), n_batch=16)


@pytest.fixture(params=["tiny", "recurrent"])
def either(request):
    return request.getfixturevalue(request.param)


def test_describes_the_model(engine):
    assert isinstance(engine, lk.Engine)
    assert (engine.vocab_size, engine.context_length, engine.max_outputs) == (49152, 1024, 512)
    assert {0, 2} <= engine.end_tokens


def test_logits_are_those_of_stock_llama_bit_for_bit(engine, smol_gguf):
    tokens = engine.tokenize("One, two, three, four. " * 70)
    assert len(tokens) > engine.max_outputs
    llm = llama_cpp.Llama(str(smol_gguf), n_ctx=1024, verbose=False)
    for step in (tokens, [5], [6]):
        llm.eval(step)
        np.testing.assert_array_equal(logits(engine, Feed(0, step))[0], logits_view(llm))


def test_many_sequences_past_one_batch_give_their_rows_in_order(either):
    first, second, third = list(range(3, 40)), list(range(50, 70)), [90, 91]
    rows = logits(either, Feed(2, first, 5), Feed(0, second, 0), Feed(1, third, 2))
    assert_close(rows, np.vstack([alone(either, first, 5), alone(either, third, 2)]))
    assert [either.tokens(i) for i in range(3)] == [second, third, first]
    assert_close(logits(either, Feed(0, [7])), alone(either, [*second, 7]))


@pytest.mark.parametrize("length", [15, 16, 17, 32, 33])
@pytest.mark.parametrize("outputs", [0, 1, 15])
def test_outputs_at_batch_edges(tiny, length, outputs):
    tokens = list(range(3, 3 + length))
    one_by_one = np.vstack([logits(tiny, Feed(1, [token])) for token in tokens])
    assert_close(logits(tiny, Feed(0, tokens, outputs)), one_by_one[length - outputs :])


def test_forks_go_their_own_ways(either):
    either.feed([Feed(0, [4, 5, 6]), Feed(1, [9] * 7)])
    either.fork(0, 1)
    either.fork(0, 0)
    rows = logits(either, Feed(0, [10]), Feed(1, [20]))
    assert_close(rows, np.vstack([alone(either, [4, 5, 6, 10]), alone(either, [4, 5, 6, 20])]))
    either.truncate(0, 0)
    assert_close(logits(either, Feed(1, [21])), alone(either, [4, 5, 6, 20, 21]))


def test_real_model_continues_two_forks_at_once(engine):
    engine.feed([Feed(0, engine.tokenize("The capital of"), 0)])
    engine.fork(0, 5)
    rows = engine.feed(
        [
            Feed(5, engine.tokenize(" France is called")),
            Feed(0, engine.tokenize(" Italy is called")),
        ]
    )
    assert [engine.token_bytes(token) for token in lk.argmax(rows)] == [b" Paris", b" Rome"]


@pytest.mark.parametrize(("kind", "kept"), [("tiny", 2), ("recurrent", 0)])
def test_truncate_says_what_to_replay(request, kind, kept):
    engine = request.getfixturevalue(kind)
    engine.feed([Feed(0, [4, 5, 6, 7])])
    assert engine.truncate(0, 4) == 4
    assert engine.truncate(0, 2) == kept == len(engine.tokens(0))
    assert_close(logits(engine, Feed(0, [4, 5, 9][kept:])), alone(engine, [4, 5, 9]))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda e: e.feed([]), ValueError, "nothing to feed"),
        (lambda e: e.feed(Feed(0, [1])), TypeError, "list of Feed"),
        (lambda e: e.feed([Feed(0, [])]), ValueError, "no tokens"),
        (lambda e: e.feed([Feed(0, [-1])]), ValueError, "token id"),
        (lambda e: e.feed([Feed(0, [e.vocab_size])]), ValueError, "token id"),
        (lambda e: e.feed([Feed(0, [2**32 + 1])]), ValueError, "token id"),
        (lambda e: e.feed([Feed(0, [1.0])]), TypeError, "token id"),
        (lambda e: e.feed([Feed(0, b"hi")]), TypeError, "token ids"),
        (lambda e: e.feed([Feed(4, [1])]), ValueError, "sequence must be from 0 to 3"),
        (lambda e: e.feed([Feed(-1, [1])]), ValueError, "sequence"),
        (lambda e: e.feed([Feed(1, [1]), Feed(1, [1])]), ValueError, "twice"),
        (lambda e: e.feed([Feed(0, [1], 2)]), ValueError, "outputs"),
        (lambda e: e.feed([Feed(0, [1] * 9, 9), Feed(1, [1] * 8, 8)]), ValueError, "to 16, got 17"),
        (lambda e: e.feed([Feed(0, [1] * 255)]), ValueError, "257 tokens"),
        (lambda e: e.fork(0, 4), ValueError, "sequence"),
        (lambda e: e.fork(-1, 0), ValueError, "sequence"),
        (lambda e: e.truncate(0, 3), ValueError, "length"),
        (lambda e: e.truncate(0, -1), ValueError, "length"),
        (lambda e: e.tokens(-1), ValueError, "sequence"),
        (lambda e: e.token_bytes(-1), ValueError, "token id"),
        (lambda e: e.token_bytes(e.vocab_size), ValueError, "token id"),
        (lambda e: e.tokenize(b"hi"), TypeError, "str"),
        (lambda e: e.tokenize("\ud800"), ValueError, "surrogate"),
    ],
)
def test_bad_calls_raise_and_change_nothing(tiny, call, error, message):
    rows = tiny.feed([Feed(0, np.array([4, 5]))])
    version, best = tiny.version, lk.argmax(rows)
    with pytest.raises(error, match=message):
        call(tiny)
    assert (tiny.tokens(0), tiny.version, lk.argmax(rows)) == ([4, 5], version, best)


def test_full_shared_cache_undoes_the_feed(tiny):
    tiny.feed([Feed(0, [4] * 200), Feed(1, [5])])
    with pytest.raises(ValueError, match="all sequences share, is full"):
        tiny.feed([Feed(1, [6] * 100)])
    assert tiny.tokens(1) == [5]
    assert_close(logits(tiny, Feed(1, [7])), alone(tiny, [5, 7]))


@pytest.mark.parametrize("batch", [1, 2, 3])
def test_ctrl_c_during_a_feed_undoes_it(tiny, ctrl_c_in_decode, batch):
    tiny.feed([Feed(0, [5])])
    handler = signal.getsignal(signal.SIGINT)
    ctrl_c_in_decode(batch)
    with pytest.raises(KeyboardInterrupt):
        tiny.feed([Feed(0, range(40))])
    assert signal.getsignal(signal.SIGINT) is handler
    assert tiny.tokens(0) == [5]
    assert_close(logits(tiny, Feed(0, [6])), alone(tiny, [5, 6]))


def test_threads_take_turns(tiny):
    def fill(sequence):
        for token in range(50):
            tiny.feed([Feed(sequence, [token])])

    threads = [threading.Thread(target=fill, args=(sequence,)) for sequence in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_close(logits(tiny, Feed(1, [50])), alone(tiny, range(51)))


@pytest.mark.parametrize(
    "call",
    [
        lambda e: e.feed([Feed(0, [1])]),
        lambda e: e.fork(0, 1),
        lambda e: e.truncate(0, 0),
        lambda e: e.tokens(0),
        lambda e: e.tokenize("hi"),
        lambda e: e.tokenize_chat([{"role": "user", "content": "hi"}]),
        lambda e: e.token_bytes(5),
        lambda e: lk.generate(e, [5]),
    ],
)
def test_closed_engine_raises(tiny, call):
    tiny.close()
    tiny.close()
    with pytest.raises(ValueError, match="closed"):
        call(tiny)
