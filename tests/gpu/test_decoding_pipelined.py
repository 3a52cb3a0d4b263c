"""The loop, when each pass is queued before its tokens are read."""

from itertools import islice

import numpy as np
import pytest
import torch
from gpu.engines import OnHost, Unpipelined, load, model_on, never_waiting, spoil
from support.tiny_vocabulary import IDS

import logitkit as lk

PROMPT = [1, 40, 41, 42]
# Each of these tokens makes a chunk.
LETTERS = np.isin(np.arange(320), [IDS[letter] for letter in "abcdefgh"])
RUN = {"seed": 3, "max_tokens": 12, "mask": LETTERS}


@pytest.fixture
def model(device):
    return model_on(device)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"top_k": 20, "top_p": 0.9, "repetition_penalty": 1.5, "frequency_penalty": 0.5},
        {"mask": LETTERS, "no_repeat_ngram_size": 2, "stop": ["a", "b"], "n": 4},
        {"logit_bias": {2: 5.0}, "min_tokens": 2, "n": 4},
    ],
)
def test_the_text_is_the_unpipelined_one_and_the_cpus(model, options):
    engines = [load(model), load(model, Unpipelined), load(model, OnHost)]
    ours, *others = (
        lk.generate(each, PROMPT, seed=3, max_tokens=12, **options) for each in engines
    )
    assert others == [ours, ours]
    assert len({str([each.tokens(i) for i in range(4)]) for each in engines}) == 1
    if "n" in options:
        assert len({len(each.tokens) for each in ours}) > 1


def test_bfloat16(model):
    model.to(torch.bfloat16)
    ours, cpus = (lk.generate(each, PROMPT, **RUN) for each in (load(model), load(model, OnHost)))
    assert ours == cpus


@pytest.mark.parametrize("count", [1, 3])
def test_a_step_waits_for_nothing_but_its_tokens(device, model, count):
    settings = {"mask": LETTERS, "top_p": 0.9, "repetition_penalty": 1.1, "max_tokens": 40}
    passes = spoil(model, after=99)
    scheduler = lk.Scheduler(load(model, cuda_graphs=False))
    stream = scheduler.add(PROMPT, n=count, seed=3, **settings)
    passes.clear()
    scheduler.step()
    with never_waiting(device):
        for _ in range(8):
            scheduler.step()
    assert [len(each.tokens) for each in stream.generations] == [9] * count
    assert len(passes) == 10  # The last is for the tenth token.


def test_no_pass_is_run_twice_or_past_a_known_end(model):
    engine, short = load(model), load(model, n_ctx=9)
    passes = spoil(model, after=99)
    assert lk.generate(engine, PROMPT, **RUN).finish_reason == "length"
    assert lk.generate(short, PROMPT, **RUN).finish_reason == "context"
    assert len(passes) == 12 + 5


def test_a_paused_stream(model):
    engine = load(model)
    whole = lk.generate(engine, PROMPT, **RUN)
    stream = lk.stream(engine, PROMPT, **RUN)
    start = "".join(islice(stream, 5))
    assert engine.tokens(0) == PROMPT + whole.tokens[:4]
    assert start + "".join(stream) == whole.text

    stream = lk.stream(engine, PROMPT, **RUN)
    list(islice(stream, 5))
    longer = PROMPT + whole.tokens[:4] + [50]
    again = lk.generate(engine, longer, reuse_prompt=True, **RUN)
    assert again == lk.generate(load(model, OnHost), longer, **RUN)
    with pytest.raises(RuntimeError, match="paused"):
        next(stream)


def test_ctrl_c_in_the_pass_ahead(model):
    engine, calls = load(model), iter(range(99))
    whole = lk.generate(engine, PROMPT, **RUN)

    def interrupt(*_):
        if next(calls) == 5:
            raise KeyboardInterrupt

    model.lm_head.register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt) as caught:
        lk.generate(engine, PROMPT, **RUN)
    assert caught.value.generation.tokens == whole.tokens[:4]
    assert engine.tokens(0) == PROMPT + whole.tokens[:4]
    assert lk.generate(engine, PROMPT, **RUN) == whole


@pytest.mark.parametrize("good", [0, 3, 5], ids=["first", "pipelined", "last"])
def test_a_bad_row_raises_when_it_is_read(model, good):
    engine, options = load(model), {"temperature": 0, "max_tokens": 6}
    whole = lk.generate(engine, PROMPT, **options)
    passes = spoil(model, after=good)
    with pytest.raises(lk.LogitsError) as caught:
        lk.generate(engine, PROMPT, **options)
    assert caught.value.generation.tokens == whole.tokens[:good]
    assert engine.tokens(0) == PROMPT + whole.tokens[:good]
    assert min(int(ids.min()) for ids in passes) >= 0
