"""The device's tokens are the CPU's, under every instruction set, batch size and launch shape."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from support.device import HAS_GPU, put
from support.isas import each_isa

import logitkit as lk
from logitkit import reference
from logitkit.kernels import to_host
from logitkit.kernels._arrays import set_launch_shape

pytestmark = pytest.mark.usefixtures("device")

WIDTH = 151_936 if HAS_GPU else 49_152
BATCHES = [1, 3, 32, 300] if HAS_GPU else [1, 7]
SHAPES = [(0, False), (1, False), (2, False), (8, False), (16, False), (4, True)]
CHAINS = [
    {"temperature": 0.0},
    {"temperature": 0.8},
    {"top_p": 0.95},
    {"top_p": 0.4, "temperature": 1.3},
    {"top_k": 40, "top_p": 0.95, "min_p": 0.05, "temperature": 0.8, "temperature_last": True},
    {"min_p": 0.01, "softcap": 30.0},
    {"top_k": 3000, "top_p": 0.9},
]


def rows_of(kind, width):
    """Peaked rows follow Zipf's law at several slopes, as a language model's do."""
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((12, width), np.float32)
    if kind == "masked":
        rows[rng.random(rows.shape) > 0.01] = -np.inf
    elif kind != "flat":
        slopes = np.linspace(0.9, 2.2, len(rows), dtype=np.float32)[:, None]
        rows = 1.5 * rows + 18 - slopes * np.log1p(np.arange(width, dtype=np.float32))
    return np.round(rows / 2) if kind == "tied" else rows


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("kind", ["peaked", "flat", "tied", "masked"])
def test_tokens_equal_the_cpus(kind, dtype):
    rows = rows_of(kind, WIDTH).astype(dtype)
    count = max(BATCHES)
    logits = rows[np.arange(count) % len(rows)]
    on_device = put(logits)
    # Each row has settings of its own, so every batch mixes the paths.
    chains = [CHAINS[row % len(CHAINS)] for row in range(count)]
    settings = {name: [chain.get(name) for chain in chains] for chain in CHAINS for name in chain}
    settings |= {"seed": [2**64 - 1 - row for row in range(count)], "step": list(range(count))}
    wanted = lk.sample(logits, **settings)
    for _ in each_isa():
        np.testing.assert_array_equal(lk.sample(logits, **settings), wanted)
    for row in range(len(CHAINS)):
        noise = {"seed": settings["seed"][row], "step": row}
        assert reference.sample(logits[row], **chains[row], **noise) == wanted[row]
    for size in BATCHES:
        own = {name: values[-size:] for name, values in settings.items()}
        for shape in SHAPES if HAS_GPU or size == 1 else SHAPES[:1]:
            set_launch_shape(*shape)
            found = to_host(lk.sample(on_device[-size:], **own))
            np.testing.assert_array_equal(found, wanted[-size:], f"{size} rows, {shape}")


@pytest.mark.parametrize("chain", CHAINS[1:6], ids=str)
def test_many_draws_equal_the_cpus(chain):
    """Enough, on a GPU, to reach the draws and cuts that float32 cannot settle."""
    count = 200_000 if HAS_GPU else 150
    logits = rows_of("peaked", 49_152)[5, :4000] / 2
    wanted = lk.sample(np.broadcast_to(logits, (count, 4000)), seed=9, step=2, **chain)
    found = lk.sample(put(logits).expand(count, -1), seed=9, step=2, **chain)
    np.testing.assert_array_equal(to_host(found), wanted)
    assert len(set(wanted.tolist())) > 1


REQUESTS = [
    {"top_k": 40, "top_p": 0.95, "min_p": 0.02, "temperature": 0.8},
    {"top_p": 0.95, "min_p": 0.001, "preset": "vllm"},
    {"top_p": 0.9, "softcap": 30.0},
    {"top_k": 50, "softcap": 12.0, "preset": "mlx", "top_p": 0.8},
    {"temperature": 0, "dry_multiplier": 0.8},
    *({"typical_p": 0.9}, {"top_n_sigma": 3.0}, {"top_h": 0.5}, {"epsilon_cutoff": 3e-4}),
    *({"eta_cutoff": 3e-4}, {"top_p": 0.2, "min_keep": 30}, {"dynatemp_range": 0.5}),
    *({"mirostat": 1}, {"mirostat": 2}, {"adaptive_target": 0.2}),
    {"xtc_probability": 1.0, "xtc_threshold": 0.02},
]


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize("kind", ["peaked", "flat", "tied"])
def test_slots_equal_the_cpus_on_wide_rows(device, kind, dtype):
    width, rng = WIDTH if HAS_GPU else 12_000, np.random.default_rng(1)
    rows, count = rows_of(kind, width).astype(dtype), 256 if HAS_GPU else len(REQUESTS)
    ours, theirs = (
        lk.BatchSampler(count, vocab_size=width - 271, max_length=9000, device=place)
        for place in (device, None)
    )
    for slot in range(count):
        prompt = rng.zipf(1.1, 8000 if slot % 3 else 300) % (width - 271)
        extras = {"repetition_penalty": 1.1, "frequency_penalty": 0.25, "logit_bias": {7: 1.0}}
        settings = REQUESTS[slot % len(REQUESTS)] | (extras if slot % 5 else {})
        for batch in ours, theirs:
            batch.add(slot, prompt, seed=slot, logprobs=5, **settings)
    for size, shape in zip(
        [count, 1, 3, 5, 32, 2] * (8 if HAS_GPU else 1), itertools.cycle(SHAPES)
    ):
        set_launch_shape(*shape)
        slots = rng.permutation(count)[:size]
        logits = rows[rng.integers(len(rows), size=len(slots))]
        mask = rng.integers(-(2**31), 2**31, (len(slots), width // 32), np.int32) | 0x55555555
        found = ours.sample(put(logits), put(slots), put(mask))
        np.testing.assert_array_equal(to_host(found), theirs.sample(logits, slots, mask))
        for array, wanted in zip(ours.logprobs, theirs.logprobs, strict=True):
            np.testing.assert_allclose(to_host(array), wanted, atol=2e-5)


@pytest.mark.parametrize("width", [50_257, 400_003])
def test_rows_that_are_unaligned_or_too_wide_for_shared_memory(width):
    logits = np.random.default_rng(width).gumbel(size=(3, width)).astype(np.float32)
    for chain in CHAINS[:5]:
        found = lk.sample(put(logits), seed=1, step=0, **chain)
        np.testing.assert_array_equal(to_host(found), lk.sample(logits, seed=1, step=0, **chain))
    found = to_host(lk.nll(put(logits), [0, 5, width - 1]))
    np.testing.assert_allclose(found, reference.nll(logits, [0, 5, width - 1]), atol=1e-5)


def test_offsets_have_64_bits():
    """On a GPU the rows really lie 4 GB apart; the emulator touches only their pages."""
    import torch

    logits = np.random.default_rng(0).normal(size=(2, 1000)).astype(np.float16)
    memory = torch.empty(2**31 + 2000, dtype=torch.float16, device=put(0).device)
    apart = memory.as_strided((2, 1000), (2**31 + 8, 1)).copy_(put(logits))
    assert lk.argmax(apart).tolist() == lk.argmax(logits).tolist()


@pytest.mark.parametrize("cuts", [{"top_p": 0.9}, {"min_p": 0.02}, {"top_p": 0.99, "min_p": 0.001}])
def test_filters_keep_few_tokens_or_many(cuts):
    sharpness = np.geomspace(0.3, 3, 12, dtype=np.float32)[:, None]
    logits = rows_of("peaked", 49_152)[5] * sharpness
    wanted = lk.filter_logits(logits, **cuts)
    survivors = np.isfinite(wanted).sum(1)
    assert survivors.min() < 100
    assert survivors.max() > 300
    np.testing.assert_array_equal(to_host(lk.filter_logits(put(logits), **cuts)), wanted)


@pytest.mark.parametrize("k", [257, 1000, 1024, 3000])
@pytest.mark.parametrize("kind", ["peaked", "flat", "tied", "masked"])
def test_long_top_lists_equal_the_cpus(kind, k):
    logits = rows_of(kind, WIDTH)[[0, -1]]
    for settings in {}, {"softcap": 30.0, "logit_bias": {9: -3.0, WIDTH - 1: 40.0}}:
        found = lk.top_k(put(logits), k, **settings)[0]
        np.testing.assert_array_equal(to_host(found), lk.top_k(logits, k, **settings)[0])


def test_a_token_masked_with_the_lowest_float_keeps_a_finite_log_probability():
    row = np.zeros(300, np.float32)
    row[2] = np.finfo(np.float32).min
    assert to_host(lk.log_softmax(put(row)))[2] == row[2]
