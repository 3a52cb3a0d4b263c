"""The device's tokens are the CPU's, under every instruction set, batch size and launch shape."""

import ml_dtypes
import numpy as np
import pytest
from rows import rows_of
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


def source(kind):
    if kind == "tied":
        return np.round(rows_of("real", WIDTH) / 2)
    return rows_of(kind, WIDTH)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("kind", ["real", "flat", "tied", "masked"])
def test_tokens_equal_the_cpus(kind, dtype):
    rows = source(kind).astype(dtype)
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
    logits = rows_of("real", 49_152)[5, :4000] / 2
    wanted = lk.sample(np.broadcast_to(logits, (count, 4000)), seed=9, step=2, **chain)
    found = lk.sample(put(logits).expand(count, -1), seed=9, step=2, **chain)
    np.testing.assert_array_equal(to_host(found), wanted)
    assert len(set(wanted.tolist())) > 1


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
    logits = rows_of("real", 49_152)[5] * sharpness
    wanted = lk.filter_logits(logits, **cuts)
    survivors = np.isfinite(wanted).sum(1)
    assert survivors.min() < 100
    assert survivors.max() > 300
    np.testing.assert_array_equal(to_host(lk.filter_logits(put(logits), **cuts)), wanted)
