"""Streams, graphs and CuPy, which only a GPU has."""

import ml_dtypes
import numpy as np
import pytest
import torch
from support.device import HAS_GPU, put
from support.manual import ROOT, run_examples

import logitkit as lk
from logitkit.kernels import to_host

pytestmark = pytest.mark.skipif(not HAS_GPU, reason="the emulator has no streams, graphs or CuPy")
if HAS_GPU:
    import cupy

LOGITS = np.random.default_rng(0).gumbel(size=(40, 20_000)).astype(np.float32)
LONG_WAIT = 10**9  # cycles


def every_call(logits, sampler):
    """With host lists, masks and biases, which have to be sent along."""
    temperatures = np.linspace(0.5, 2, len(logits)).tolist()
    extras = {"mask": np.arange(20_000) % 3 > 0, "logit_bias": {5: 2.0}}
    return [
        lk.sample(logits, temperature=temperatures, top_p=0.9, seed=1, step=2, **extras),
        lk.argmax(logits),
        lk.nll(logits, list(range(len(logits)))),
        lk.top_logprobs(logits, 3)[1],
        lk.filter_logits(logits, top_k=5),
        lk.merge([logits, logits], mode="probs"),
        sampler.sample(logits[0]),
        sampler.sample(logits[1]),
    ]


def test_calls_follow_the_callers_stream_and_never_wait():
    source, logits, stream = put(LOGITS), put(LOGITS * np.nan), torch.cuda.Stream()
    samplers = [lk.Sampler(1, repetition_penalty=1.5, logprobs=2) for _ in range(3)]
    with torch.cuda.stream(stream):
        every_call(source, samplers[0])  # loads the kernels, and fills the allocator
        torch.cuda.synchronize()
        torch.cuda._sleep(LONG_WAIT)
        logits.copy_(source)
        found = every_call(logits, samplers[1])
        assert not stream.query()
    stream.synchronize()
    for ours, wanted in zip(found, every_call(LOGITS, samplers[2]), strict=True):
        np.testing.assert_allclose(to_host(ours), wanted, atol=2e-5)


@pytest.mark.parametrize("count", [1, 40])
def test_a_graph_replays_with_fresh_noise_and_settings(count):
    logits, step, top_p = put(LOGITS[:count]), put(0), put(np.ones(count))
    given = {"seed": list(range(count)), "logit_bias": {7: 1.0}}
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step += 1
        tokens = lk.sample(logits, step=step, top_p=top_p, **given)
        plain = lk.sample(logits, seed=3, step=step)
    seen = set()
    for replay in range(1, 9):
        top_p.fill_(share := 1 - replay / 32)
        graph.replay()
        assert (
            tokens.tolist() == lk.sample(LOGITS[:count], step=replay, top_p=share, **given).tolist()
        )
        assert plain.tolist() == lk.sample(LOGITS[:count], seed=3, step=replay).tolist()
        seen.add(int(plain[0]))
    assert len(seen) > 1


def test_each_call_sees_what_the_kernel_before_it_wrote():
    source, logits = put(LOGITS), put(LOGITS[0])
    found = [lk.argmax(torch.add(source[i % 40], 0, out=logits)) for i in range(400)]
    assert torch.stack(found).tolist() == LOGITS.argmax(1).tolist() * 10


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_cupy_arrays_give_cupy_arrays(dtype):
    logits = LOGITS.astype(dtype)
    with cupy.cuda.Stream(non_blocking=True):
        on_gpu = cupy.asarray(logits)
        found = every_call(on_gpu, lk.Sampler(1, repetition_penalty=1.5))
        found.append(lk.sample(on_gpu[:, ::-1], seed=cupy.arange(40), step=cupy.array(3)))
        assert all(isinstance(each, cupy.ndarray) for each in found)
        found = [to_host(each) for each in found]
    wanted = every_call(logits, lk.Sampler(1, repetition_penalty=1.5))
    wanted.append(lk.sample(logits[:, ::-1], seed=range(40), step=3))
    for ours, theirs in zip(found, wanted, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5)


def test_cupy_captures_too():
    with cupy.cuda.Stream(non_blocking=True) as stream:
        logits, step = cupy.asarray(LOGITS), cupy.array(4)
        lk.sample(logits, seed=1, step=step)
        stream.begin_capture()
        tokens = lk.sample(logits, seed=1, step=step)
        graph = stream.end_capture()
        step += 1
        graph.launch(stream)
        assert tokens.tolist() == lk.sample(LOGITS, seed=1, step=5).tolist()


def test_host_logits_take_no_device_mask():
    with pytest.raises(TypeError, match="mask"):
        lk.argmax(LOGITS, mask=put(np.ones(20_000, bool)))


def test_the_manuals_examples():
    run_examples(ROOT / "docs" / "cuda.md")
