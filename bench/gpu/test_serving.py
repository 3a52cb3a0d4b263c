"""A BatchSampler with the settings that serving engines send. The goals are for an H100."""

import functools

import numpy as np
import pytest
import torch
from gpu.graphs import OTHER_ROWS, WIDTH, eagerly, inputs_of, plain_read, replayed

import logitkit as lk

BATCHES = [1, 32, 256]
cached_inputs = functools.lru_cache(maxsize=1)(inputs_of)


def serving_mix(rng, width, **changes):
    return {
        "temperature": rng.uniform(0.6, 1.1),
        "top_k": int(rng.integers(20, 65)),
        "top_p": rng.uniform(0.85, 0.97),
        "min_p": rng.uniform(0.001, 0.05),
        "repetition_penalty": 1.1,
        "frequency_penalty": 0.1,
        "presence_penalty": 0.2,
        "logit_bias": dict(
            zip(rng.choice(width, 10, False).tolist(), rng.normal(size=10), strict=True)
        ),
        "logprobs": 5,
    } | changes


# the tokens of the history, changes to the mix, and the goals in microseconds for each batch size
MIXES = {
    "mix": (1000, {}, (15, 30, 90)),
    "long": (8000, {}, (25, 40, 110)),
    "no_top_k": (1000, {"top_k": 0}, (25, 40, 110)),
    "vllm_order": (1000, {"top_k": 0, "preset": "vllm"}, (25, 40, 110)),
}
STAGES = {
    "dry": {"dry_multiplier": 0.8, "dry_breakers": [4, 5]},
    "xtc": {"xtc_probability": 1.0},
    "typical": {"typical_p": 0.9},
    "top_n_sigma": {"top_n_sigma": 1.0},
    "top_h": {"top_h": 0.4},
    "epsilon": {"epsilon_cutoff": 3e-4},
    "eta": {"eta_cutoff": 3e-4},
    "min_keep": {"top_p": 0.9, "min_keep": 5},
    "dynatemp": {"dynatemp_range": 0.5},
    "mirostat_1": {"mirostat": 1},
    "mirostat_2": {"mirostat": 2},
    "adaptive_p": {"adaptive_target": 0.3},
}


def draws(inputs, history, settings, masked):
    """A call that draws for all rows. The first draws are held to the CPU's."""
    (count, width), rng = inputs[0].shape, np.random.default_rng(0)
    ours, twin = (
        lk.BatchSampler(count, vocab_size=width, max_length=history + 1000, device=device)
        for device in ("cuda", None)
    )
    for slot in range(count):
        prompt, own = rng.zipf(1.15, history) % width, settings(rng)  # as many repeats as a text
        for batch in ours, twin:
            batch.add(slot, prompt, seed=slot, **own)
    slots = torch.randperm(count, generator=torch.Generator().manual_seed(0))
    words = torch.from_numpy(rng.integers(-(2**31), 2**31, (3, count, width // 32), np.int32))
    mask = words[0] | words[1] | words[2] if masked else None  # It allows seven tokens in eight.
    slots_there, mask_there = slots.cuda(), mask.cuda() if masked else None
    for logits in inputs[:2]:
        found = ours.sample(logits, slots_there, mask_there)
        assert torch.equal(found.cpu(), twin.sample(logits.cpu(), slots, mask))
    return lambda logits, _: ours.sample(logits, slots_there, mask_there)


def measure(record, call, inputs, goal=None):
    seconds = {"logitkit": replayed(call, inputs), "read": replayed(plain_read, inputs)}
    record(seconds | ({"goal": goal / 1e6} if goal else {}), {"goal": 1} if goal else {})


@pytest.mark.parametrize("work", MIXES)
@pytest.mark.parametrize("batch", BATCHES)
def test_gpu_serving(record, batch, work):
    history, changes, goals = MIXES[work]
    inputs = cached_inputs("real", batch, WIDTH, torch.float32)
    call = draws(inputs, history, lambda rng: serving_mix(rng, WIDTH, **changes), masked=True)
    measure(record, call, inputs, goals[BATCHES.index(batch)])


@pytest.mark.parametrize("work", STAGES)
@pytest.mark.parametrize("batch", BATCHES)
def test_gpu_stages(record, batch, work):
    inputs = cached_inputs("real", batch, WIDTH, torch.float32)
    call = draws(inputs, 1000, lambda _: STAGES[work], masked=False)
    measure(record, call, inputs, (40, 60, 160)[BATCHES.index(batch)])


@pytest.mark.parametrize("work", ["mix", "no_top_k"])
@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize(("kind", "width", "dtype"), OTHER_ROWS)
def test_gpu_serving_rows(record, kind, width, dtype, batch, work):
    history, changes, _ = MIXES[work]
    inputs = cached_inputs(kind, batch, width, getattr(torch, dtype))
    call = draws(inputs, history, lambda rng: serving_mix(rng, width, **changes), masked=True)
    measure(record, call, inputs)


@pytest.mark.parametrize("batch", BATCHES)
def test_gpu_eager_serving(record, batch):
    inputs = cached_inputs("real", batch, WIDTH, torch.float32)
    call = draws(inputs, 1000, lambda rng: serving_mix(rng, WIDTH), masked=True)
    record({"logitkit": eagerly(call, inputs), "read": eagerly(plain_read, inputs)}, {})
