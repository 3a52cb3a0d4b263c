"""What is particular to the llama.cpp Engine. test_conformance.py has the rest."""

import signal

import llama_cpp
import numpy as np
import pytest
from support.feeding import alone, assert_close, logits
from support.tiny_gguf import write_mamba

import logitkit as lk
from logitkit import Feed
from logitkit.integrations import logits_view


@pytest.fixture
def tiny(tiny_gguf):
    return lk.load(tiny_gguf, n_ctx=256, n_batch=16, max_sequences=4, kv_type="f32")


@pytest.fixture
def recurrent(tmp_path):
    return lk.load(write_mamba(tmp_path / "mamba.gguf"), n_batch=16)


def test_describes_the_model(engine):
    assert isinstance(engine, lk.Engine)
    assert (engine.vocab_size, engine.context_length, engine.max_outputs) == (49152, 1024, 512)
    assert {0, 2} <= engine.end_tokens


def test_logits_are_those_of_stock_llama_bit_for_bit(engine, smol_gguf):
    tokens = engine.tokenize("One, two, three, four. " * 70)
    assert len(tokens) > engine.max_outputs
    llm = llama_cpp.Llama(str(smol_gguf), n_ctx=1024, flash_attn=True, verbose=False)
    for step in (tokens, [5], [6]):
        llm.eval(step)
        np.testing.assert_array_equal(logits(engine, Feed(0, step))[0], logits_view(llm))


@pytest.mark.parametrize(("kind", "kept"), [("tiny", 2), ("recurrent", 0)])
def test_truncate_says_what_to_replay(request, kind, kept):
    engine = request.getfixturevalue(kind)
    engine.feed([Feed(0, [4, 5, 6, 7])])
    assert engine.truncate(0, 4) == 4
    assert engine.truncate(0, 2) == kept == len(engine.tokens(0))
    assert_close(logits(engine, Feed(0, [4, 5, 9][kept:])), alone(engine, [4, 5, 9]))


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
