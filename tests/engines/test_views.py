"""Logits are read in llama.cpp's memory, which outlives every view of it."""

import ctypes
import gc

import llama_cpp
import numpy as np
import pytest

import logitkit as lk
from logitkit import Feed
from logitkit.integrations import logits_view


def address(pointer):
    return ctypes.cast(pointer, ctypes.c_void_p).value


@pytest.fixture
def freed(monkeypatch):
    """What llama.cpp has been told to free, in order."""
    gc.collect()
    events = []
    for name, kind in (("llama_free", "context"), ("llama_model_free", "model")):
        free = getattr(llama_cpp, name)

        def spy(pointer, free=free, kind=kind):
            events.append(kind)
            free(pointer)

        monkeypatch.setattr(llama_cpp, name, spy)
        monkeypatch.setattr(llama_cpp.llama_cpp, name, spy)
    return events


def test_rows_share_llama_cpps_address(engine):
    rows = engine.feed([Feed(0, [5, 6, 7], 2), Feed(1, [8])])
    (view,) = rows.buffers
    context = engine._parts.context.pointer
    assert view.shape == (3, engine.vocab_size)
    assert view.ctypes.data == address(llama_cpp.llama_get_logits(context))
    last = llama_cpp.llama_get_logits_ith(context, -1)
    last[123] = 1000.0
    assert lk.argmax(rows[2]) == 123


def test_view_of_a_llama_shares_its_address(smol_gguf):
    llm = llama_cpp.Llama(str(smol_gguf), logits_all=True, verbose=False)
    llm.eval([5, 6, 7])
    for row in (0, 1, -1):
        expected = address(llama_cpp.llama_get_logits_ith(llm.ctx, row))
        assert logits_view(llm, row).ctypes.data == expected
    np.testing.assert_array_equal(logits_view(llm, None), llm.scores[:3])
    with pytest.raises(IndexError):
        logits_view(llm, 3)


def test_no_view_without_fresh_logits(tiny_gguf):
    llm = llama_cpp.Llama(str(tiny_gguf), verbose=False)
    with pytest.raises(ValueError, match="no logits"):
        logits_view(llm)
    llm.eval([5, 6])
    assert logits_view(llm, None).shape == (1, llm.n_vocab())
    llm.reset()
    with pytest.raises(ValueError, match="no logits"):
        logits_view(llm)
    llm.close()
    with pytest.raises(ValueError, match="closed"):
        logits_view(llm)


def test_rows_expire_at_the_next_feed_and_at_close(tiny_gguf):
    engine = lk.load(tiny_gguf)
    for end in (lambda: engine.feed([Feed(0, [6])]), engine.close):
        row = engine.feed([Feed(0, [5])])[0]
        engine.fork(0, 1)
        assert lk.argmax(row) >= 0
        end()
        with pytest.raises(ValueError, match="expired"):
            lk.argmax(row)


def test_close_frees_at_once(tiny_gguf, freed):
    engine = lk.load(tiny_gguf)
    lk.generate(engine, "hi", max_tokens=3)
    engine.close()
    assert freed == ["context", "model"]


def test_a_view_outlives_its_engine(tiny_gguf, freed):
    engine = lk.load(tiny_gguf)
    view = engine.feed([Feed(0, [5])]).buffers[0][0]
    engine.close()
    assert freed == []
    del view
    assert freed == ["context", "model"]


def test_a_view_outlives_a_closed_llama(tiny_gguf, freed):
    llm = llama_cpp.Llama(str(tiny_gguf), verbose=False)
    llm.eval([5])
    view = logits_view(llm)
    llm.close()
    assert freed == []
    del view
    assert freed == ["context", "model"]


def test_a_view_of_an_engine_outlives_its_llama(tiny_gguf, freed):
    llm = llama_cpp.Llama(str(tiny_gguf), verbose=False)
    engine = lk.load(llm)
    view = engine.feed([Feed(0, [5])]).buffers[0]
    llm.close()
    assert freed == ["context"]
    del view
    assert freed == ["context", "context", "model"]


def test_a_view_survives_the_growth_of_the_output_buffer(engine, smol_gguf):
    held = lk.load(smol_gguf, n_ctx=256)
    view = held.feed([Feed(0, [5, 6, 7])]).buffers[0]
    feeds = [Feed(1, [9], 1), Feed(0, range(100, 170), 70)]
    before = engine.feed([Feed(0, [5, 6, 7])]).buffers[0].copy()
    for each in (held, engine):
        each.fork(0, 1)
    np.testing.assert_array_equal(held.feed(feeds).buffers[0], engine.feed(feeds).buffers[0])
    np.testing.assert_array_equal(view, before)


def test_the_buffer_stays_in_place_for_a_row_per_sequence(engine):
    first = engine.feed([Feed(0, [5])]).buffers[0]
    feeds = [Feed(sequence, [5]) for sequence in range(engine.max_sequences)]
    assert engine.feed(feeds).buffers[0].ctypes.data == first.ctypes.data


@pytest.mark.parametrize("last", ["", "lk.attach(llm); import torch"])
def test_exit_with_everything_still_open_is_silent(python, tiny_gguf, last):
    script = """
import sys, llama_cpp, logitkit as lk
from logitkit.integrations import logits_view
own = lk.load(sys.argv[1])
llm = llama_cpp.Llama(sys.argv[1], n_ctx=0, verbose=False)
llm.eval([5])
shared = lk.load(llm)
views = [e.feed([lk.Feed(0, [5])]).buffers for e in (own, shared)], logits_view(llm)
"""
    result = python("-c", script + last, tiny_gguf)
    assert (result.returncode, result.stdout, result.stderr) == (0, b"", b"")
