"""What every Engine does. To hold a new one to it, add it to support/families.py."""

import functools
import random
import threading

import numpy as np
import pytest
from support.families import ALL_KINDS, LIMITS, load_kind, tolerance
from support.feeding import alone, assert_close, logits
from support.tiny_vocabulary import IDS

import logitkit as lk
from logitkit import Feed

SINGLE_MODELS = ["llama.cpp", "recurrent", "transformers", "sliding"]
KINDS = [*SINGLE_MODELS, "fusion"]


@pytest.fixture
def build(tmp_path):
    return functools.partial(load_kind, tmp_path)


@pytest.fixture(params=KINDS)
def any_engine(request, build):
    return build(request.param)


def test_describes_itself(any_engine):
    assert isinstance(any_engine, lk.Engine)
    assert (any_engine.vocab_size, any_engine.end_tokens) == (len(IDS), {IDS["</s>"]})
    limits = any_engine.context_length, any_engine.max_outputs, any_engine.max_sequences
    assert limits == tuple(LIMITS.values())
    rows = any_engine.feed([Feed(0, [4, 5, 6], 2)])
    assert (len(rows), rows.vocab_size) == (2, len(IDS))


def test_text_stays_text_and_gets_one_bos(any_engine):
    bos, eos, hi = IDS["<s>"], IDS["</s>"], IDS["▁hi"]
    assert any_engine.tokenize("") == [bos]
    assert any_engine.tokenize("hi") == [bos, hi]
    assert any_engine.tokenize("<s>hi", special=True).count(bos) == 1
    tokens = any_engine.tokenize("hi €</s>", start=False)
    assert b"".join(map(any_engine.token_bytes, tokens)).decode() == " hi €</s>"
    assert (any_engine.token_bytes(eos), any_engine.token_bytes(eos, special=True)) == (
        b"",
        b"</s>",
    )
    plain, tricky = (
        any_engine.tokenize_chat([{"role": "user", "content": f"a <{mark}s> b"}] * 2)
        for mark in "-/"
    )
    assert tricky == [IDS["<0x2F>"] if token == IDS["<0x2D>"] else token for token in plain]


def test_many_sequences_past_one_batch_give_their_rows_in_order(any_engine):
    first, second, third = list(range(3, 40)), list(range(50, 70)), [90, 91]
    rows = logits(any_engine, Feed(2, first, 5), Feed(0, second, 0), Feed(1, third, 2))
    assert_close(rows, np.vstack([alone(any_engine, first, 5), alone(any_engine, third, 2)]))
    assert [any_engine.tokens(i) for i in range(3)] == [second, third, first]
    assert_close(logits(any_engine, Feed(0, [7])), alone(any_engine, [*second, 7]))


@pytest.mark.parametrize("length", [15, 16, 17, 32, 33])
@pytest.mark.parametrize("outputs", [0, 1, 15])
def test_outputs_at_batch_edges(any_engine, length, outputs):
    tokens = list(range(3, 3 + length))
    one_by_one = np.vstack([logits(any_engine, Feed(1, [token])) for token in tokens])
    assert_close(logits(any_engine, Feed(0, tokens, outputs)), one_by_one[length - outputs :])


def test_forks_go_their_own_ways(any_engine):
    any_engine.feed([Feed(0, [4, 5, 6]), Feed(1, [9] * 7)])
    any_engine.fork(0, 1)
    any_engine.fork(0, 0)
    rows = logits(any_engine, Feed(0, [10]), Feed(1, [20]))
    assert_close(
        rows, np.vstack([alone(any_engine, [4, 5, 6, 10]), alone(any_engine, [4, 5, 6, 20])])
    )
    any_engine.truncate(0, 0)
    assert_close(logits(any_engine, Feed(1, [21])), alone(any_engine, [4, 5, 6, 20, 21]))


@pytest.mark.parametrize("kind", ALL_KINDS)
def test_any_mix_of_feeds_forks_and_truncations_equals_a_fresh_pass(build, kind):
    engine, fresh = build(kind), build(kind, n_batch=64)
    chance, held = random.Random(0), [[], [], [], []]
    for _ in range(80):
        source, target = chance.choices(range(4), k=2)
        if chance.random() < 0.3:
            engine.fork(source, target)
            held[target] = list(held[source])
        if chance.random() < 0.5:
            length = max(len(held[source]) - chance.choice([1, 2, 5, 12, 25]), 0)
            kept = engine.truncate(source, length)
            assert kept in (length, 0)
            del held[source][kept:]
        feeds = []
        for sequence in chance.sample(range(4), chance.randint(1, 4)):
            if len(held[sequence]) > 50:
                del held[sequence][engine.truncate(sequence, 20) :]
            tokens = chance.choices(range(len(IDS)), k=chance.choice([1, 1, 2, 9]))
            feeds.append(Feed(sequence, tokens, chance.randint(0, min(len(tokens), 4))))
            held[sequence] += tokens
        rows = logits(engine, *feeds)
        assert [engine.tokens(sequence) for sequence in range(4)] == held
        expected = [alone(fresh, held[feed.sequence], feed.outputs) for feed in feeds]
        assert_close(rows, np.vstack(expected), tolerance(kind))


@pytest.mark.parametrize("kind", ["gemma3.gguf", "gpt-oss.gguf"])
def test_a_sliding_window_steps_back_while_its_cells_are_there(build, kind):
    engine, tokens = build(kind), list(range(3, 60))
    engine.feed([Feed(0, tokens)])
    assert engine.truncate(0, 20) == 20
    assert_close(logits(engine, Feed(0, [7])), alone(engine, [*tokens[:20], 7]), tolerance(kind))


@pytest.mark.parametrize("kind", ALL_KINDS)
def test_decoding_methods_agree_with_plain_generation(build, kind):
    engine, prompt = build(kind), [1, *[260, 261, 262] * 6]
    options = {"max_tokens": 30, "min_tokens": 30, "seed": 1, "temperature": 0.5}
    plain = lk.generate(engine, prompt, **options).tokens
    assert lk.generate(engine, prompt, n=3, **options)[0].tokens == plain
    assert lk.generate(engine, prompt, reuse_prompt=True, **options).tokens == plain
    assert lk.generate(engine, prompt, draft="lookup", draft_length=4, **options).tokens == plain
    for hypothesis in lk.beam_search(engine, prompt, 3, max_tokens=12):
        scored = lk.score(engine, hypothesis.tokens, context=prompt)
        assert_close(-scored.nll, hypothesis.token_logprobs, tolerance(kind))


def test_changes_show_in_the_version_and_only_feeds_expire_rows(any_engine):
    versions = [any_engine.version]
    rows = any_engine.feed([Feed(0, [4, 5])])
    best = lk.argmax(rows)
    for change in (lambda: any_engine.fork(0, 1), lambda: any_engine.truncate(0, 1)):
        versions.append(any_engine.version)
        change()
    assert versions[0] < versions[1] < versions[2] < any_engine.version
    assert lk.argmax(rows) == best
    later = any_engine.feed([Feed(1, [6])])
    with pytest.raises(ValueError, match="expired"):
        lk.argmax(rows)
    any_engine.close()
    with pytest.raises(ValueError, match="expired"):
        lk.argmax(later)


def test_generate_and_score_agree(any_engine):
    result = lk.generate(any_engine, "hi", max_tokens=20, min_tokens=20, seed=1, logprobs=1)
    again = lk.generate(any_engine, "hi", max_tokens=20, min_tokens=20, seed=1)
    assert again.tokens == result.tokens
    scored = lk.score(any_engine, result.tokens, context=result.prompt_tokens)
    assert_close(-scored.nll, [each.logprob for each in result.logprobs])


@pytest.mark.parametrize("name", ["engine", "transformers_engine"])
def test_real_model_continues_two_forks_at_once(request, name):
    engine = request.getfixturevalue(name)
    engine.truncate(0, 0)
    engine.feed([Feed(0, engine.tokenize("The capital of"), 0)])
    engine.fork(0, 5)
    rows = engine.feed(
        [
            Feed(5, engine.tokenize(" France is called")),
            Feed(0, engine.tokenize(" Italy is called")),
        ]
    )
    assert [engine.token_bytes(token) for token in lk.argmax(rows)] == [b" Paris", b" Rome"]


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
def test_bad_calls_raise_and_change_nothing(any_engine, call, error, message):
    rows = any_engine.feed([Feed(0, np.array([4, 5]))])
    version, best = any_engine.version, lk.argmax(rows)
    with pytest.raises(error, match=message):
        call(any_engine)
    assert (any_engine.tokens(0), any_engine.version, lk.argmax(rows)) == ([4, 5], version, best)


@pytest.mark.parametrize("any_engine", SINGLE_MODELS, indirect=True)
def test_threads_take_turns(any_engine):
    def fill(sequence):
        for token in range(50):
            any_engine.feed([Feed(sequence, [token])])

    threads = [threading.Thread(target=fill, args=(sequence,)) for sequence in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_close(logits(any_engine, Feed(1, [50])), alone(any_engine, range(51)))


@pytest.mark.parametrize(
    "call",
    [
        lambda e: e.feed([Feed(0, [1])]),
        lambda e: e.fork(0, 1),
        lambda e: e.truncate(0, 0),
        lambda e: e.tokenize("hi"),
        lambda e: e.tokenize_chat([{"role": "user", "content": "hi"}]),
        lambda e: e.token_bytes(5),
        lambda e: lk.generate(e, [5]),
    ],
)
def test_closed_engine_raises(any_engine, call):
    any_engine.close()
    any_engine.close()
    with pytest.raises(ValueError, match="closed"):
        call(any_engine)


@pytest.mark.parametrize("any_engine", SINGLE_MODELS, indirect=True)
def test_closed_engine_lists_no_tokens(any_engine):
    any_engine.close()
    with pytest.raises(ValueError, match="closed"):
        any_engine.tokens(0)
