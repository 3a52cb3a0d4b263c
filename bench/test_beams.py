"""The beam step, and whole searches beside transformers'."""

import time

import llama_cpp
import numpy as np
import peers
import torch
import transformers
from rows import CAUSAL_MODEL, rows_of

import logitkit as lk
from logitkit.kernels import usable_cores
from logitkit.sampler.beams import extend

PROMPT = "The harbour was quiet that morning, and"


def test_step_of_8_beams(race):
    rows = rows_of("real", 151_936)
    x = rows[:8].copy()
    refreshes = [lambda i=i: np.copyto(x, rows[i : i + 8]) for i in range(0, 48, 8)]
    samplers, scores = [lk.Sampler(0) for _ in x], [-0.1 * i for i in range(8)]
    tensor, offsets = peers.tensor_of(x), torch.tensor(scores)[:, None]
    contenders = {
        "logitkit": lambda: extend(samplers, x, scores, 16),
        "torch": lambda: tensor.log_softmax(-1).add_(offsets).view(-1).topk(16),
        "read": peers.plain_read(x),
    }
    race(contenders, refreshes, {"torch": 5})


def test_4_beams_of_32_tokens(race):
    """Q8_0 against float32, so the weights differ. Both have every core."""
    torch.set_num_threads(cores := usable_cores())
    engine = lk.load(CAUSAL_MODEL, n_ctx=512, n_threads=cores)
    model = transformers.AutoModelForCausalLM.from_pretrained(CAUSAL_MODEL, dtype=torch.float32)
    ids = torch.tensor([engine.tokenize(PROMPT)])
    options = {"num_beams": 4, "max_new_tokens": 32, "min_new_tokens": 32, "do_sample": False}
    contenders = {
        "logitkit": lambda: lk.beam_search(engine, PROMPT, 4, max_tokens=32, min_tokens=32),
        "transformers": lambda: model.generate(ids, attention_mask=torch.ones_like(ids), **options),
    }
    race(contenders, goals={"transformers": 3})


def test_share_outside_the_model(record, monkeypatch):
    engine, inside = lk.load(CAUSAL_MODEL, n_ctx=512), [0.0]

    def timed(*arguments, decode=llama_cpp.llama_decode):
        start = time.perf_counter()
        status = decode(*arguments)
        inside[0] += time.perf_counter() - start
        return status

    monkeypatch.setattr(llama_cpp, "llama_decode", timed)
    start = time.perf_counter()
    lk.beam_search(engine, PROMPT, 4, max_tokens=32, min_tokens=32)
    record(
        {"logitkit": time.perf_counter() - start, "llama_decode": inside[0]}, {"llama_decode": 0.98}
    )
