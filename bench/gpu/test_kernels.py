"""The CUDA kernels beside torch and a plain read. The goals are for an H100."""

import functools

import pytest
import torch
from gpu.graphs import OTHER_ROWS, WIDTH, eagerly, inputs_of, plain_read, replayed

import logitkit as lk

cached_inputs = functools.lru_cache(maxsize=1)(inputs_of)


def torch_draw(weights):
    """What torch.multinomial does, without its checks, which wait for the device."""
    return (weights / torch.empty_like(weights).exponential_()).argmax(-1)


def torch_nucleus(values, ids):
    weights = values.softmax(-1, dtype=torch.float32)
    weights = weights.masked_fill(weights.cumsum(-1) - weights >= 0.95, 0)
    return ids.gather(-1, torch_draw(weights)[:, None])


@functools.cache
def targets(batch):
    return torch.arange(batch, device="cuda") * 97


# ours, torch, and the goals in microseconds at batches of 1, 32 and 256
DRAWS = {
    "greedy": (lambda x, step: lk.argmax(x), lambda x, _: x.argmax(-1), (4, 12, 57)),
    "temperature": (
        lambda x, step: lk.sample(x, temperature=0.8, seed=1, step=step),
        lambda x, _: torch_draw((x / 0.8).softmax(-1, dtype=torch.float32)),
        (5, 15, 60),
    ),
    "top_p": (
        lambda x, step: lk.sample(x, top_p=0.95, seed=1, step=step),
        lambda x, _: torch_nucleus(*x.sort(descending=True)),
        (10, 25, 85),
    ),
    "top_k_top_p": (
        lambda x, step: lk.sample(x, top_k=40, top_p=0.95, seed=1, step=step),
        lambda x, _: torch_nucleus(*x.topk(40)),
        (10, 22, 75),
    ),
    "nll": (
        lambda x, _: lk.nll(x, targets(len(x))),
        lambda x, _: torch.nn.functional.cross_entropy(x, targets(len(x)), reduction="none"),
        (6, 15, 65),
    ),
}
OTHERS = {
    "top_logprobs": (lambda x, _: lk.top_logprobs(x, 5), lambda x, _: x.log_softmax(-1).topk(5)),
    "top_1000": (lambda x, _: lk.top_k(x, 1000), lambda x, _: x.topk(1000)),
    "entropy": (
        lambda x, _: lk.entropy(x),
        lambda x, _: torch.special.entr(x.softmax(-1)).sum(-1),
    ),
    "log_softmax": (lambda x, _: lk.log_softmax(x), lambda x, _: x.log_softmax(-1)),
    "softcap": (lambda x, _: lk.softcap(x, 30.0), lambda x, _: (x / 30).tanh_().mul_(30)),
    "merge": (
        lambda x, _: lk.merge([x[:, : WIDTH // 2], x[:, WIDTH // 2 :]], [0.7, 0.3]),
        lambda x, _: x[:, : WIDTH // 2].lerp(x[:, WIDTH // 2 :], 0.3),
    ),
    "filter_top_k": (
        lambda x, _: lk.filter_logits(x, top_k=40),
        lambda x, _: x.masked_fill(x < x.topk(40).values[:, -1:], -torch.inf),
    ),
    "filter_top_p": (lambda x, _: lk.filter_logits(x, top_p=0.95), lambda x, _: x.sort().values),
    "bias_top_p": (
        lambda x, step: lk.sample(x, top_p=0.95, logit_bias={4: 1.0, 900: -2.0}, seed=1, step=step),
        DRAWS["top_p"][1],
    ),
    "device_settings": (
        lambda x, step: lk.sample(x, top_p=shares(len(x)), seed=targets(len(x)), step=step),
        DRAWS["top_p"][1],
    ),
}


@functools.cache
def shares(batch):
    return torch.full((batch,), 0.95, device="cuda")


CAPPED = {
    "greedy": lambda x, step: lk.argmax(x, softcap=30.0),
    "temperature": lambda x, step: lk.sample(x, temperature=0.8, softcap=30.0, seed=1, step=step),
    "top_p": lambda x, step: lk.sample(x, top_p=0.95, softcap=30.0, seed=1, step=step),
    "top_k_top_p": lambda x, step: lk.sample(
        x, top_k=40, top_p=0.95, softcap=30.0, seed=1, step=step
    ),
    "nll": lambda x, _: lk.nll(x, targets(len(x)), softcap=30.0),
}


def compare(record, ours, peer, inputs, goal=None):
    seconds = {
        "logitkit": replayed(ours, inputs),
        "read": replayed(plain_read, inputs),
        "torch": replayed(peer, inputs, replays=3),
    }
    record(seconds | ({"goal": goal / 1e6} if goal else {}), {"goal": 1} if goal else {"torch": 1})


@pytest.mark.parametrize("work", DRAWS)
@pytest.mark.parametrize("batch", [1, 32, 256])
def test_gpu_goals(record, batch, work):
    ours, peer, goals = DRAWS[work]
    inputs = cached_inputs("real", batch, WIDTH, torch.float32)
    compare(record, ours, peer, inputs, goals[[1, 32, 256].index(batch)])


@pytest.mark.parametrize("work", DRAWS)
@pytest.mark.parametrize("batch", [1, 32, 256])
@pytest.mark.parametrize(("kind", "width", "dtype"), OTHER_ROWS)
def test_gpu_rows(record, kind, width, dtype, batch, work):
    compare(record, *DRAWS[work][:2], cached_inputs(kind, batch, width, getattr(torch, dtype)))


@pytest.mark.parametrize("work", CAPPED)
@pytest.mark.parametrize("batch", [1, 32, 256])
def test_gpu_softcap(record, batch, work):
    def peer(x, step):
        return DRAWS[work][1]((x / 30).tanh_().mul_(30), step)

    inputs = cached_inputs("real", batch, WIDTH, torch.float32)
    compare(record, CAPPED[work], peer, inputs, {1: 10, 32: 25, 256: 85}[batch])


@pytest.mark.parametrize("work", OTHERS)
@pytest.mark.parametrize("batch", [1, 256])
def test_gpu_others(record, batch, work):
    compare(record, *OTHERS[work], cached_inputs("real", batch, WIDTH, torch.float32))


def test_gpu_eager_top_p(record):
    inputs = cached_inputs("real", 1, WIDTH, torch.float32)
    ours, peer, _ = DRAWS["top_p"]
    seconds = {"logitkit": eagerly(ours, inputs), "torch": eagerly(peer, inputs), "goal": 25e-6}
    record(seconds | {"read": eagerly(plain_read, inputs)}, {"goal": 1})


@pytest.mark.parametrize("history", [100, 8000])
def test_gpu_eager_sampler(record, history):
    inputs = cached_inputs("real", 1, WIDTH, torch.float32)
    seen = torch.randint(30_000, (1, history), generator=torch.Generator().manual_seed(0)).cuda()
    sampler = lk.Sampler(1, repetition_penalty=1.1, top_k=40, top_p=0.95)
    sampler.reset(seen[0].tolist())

    def peer(x, _):
        y = x.gather(1, seen)
        return DRAWS["top_k_top_p"][1](x.scatter(1, seen, y.where(y > 0, y * 1.21) / 1.1), None)

    seconds = {"logitkit": eagerly(lambda x, _: sampler.sample(x), inputs)}
    record(seconds | {"torch": eagerly(peer, inputs)}, {"torch": 1})


@pytest.mark.parametrize("k", [40, None])
@pytest.mark.parametrize("batch", [1, 32, 256])
def test_gpu_beside_vllm(record, batch, k):
    """Both have their settings on the device. vLLM only filters here, and does not sample.

    It works in place, so each call gets a copy of the logits, whose time is taken off.
    """
    kernel = pytest.importorskip("vllm.v1.sample.ops.topk_topp_triton").apply_top_k_top_p_triton
    inputs, top_p = cached_inputs("real", batch, WIDTH, torch.float32), shares(batch)
    top_k, room = k and torch.full_like(top_p, k, dtype=torch.int32), torch.empty_like(inputs[0])
    both = replayed(lambda x, _: kernel(room.copy_(x), top_k, top_p), inputs)
    ours = replayed(
        lambda x, step: lk.sample(x, top_k=top_k, top_p=top_p, seed=1, step=step), inputs
    )
    record(
        {"logitkit": ours, "vllm": both - replayed(lambda x, _: room.copy_(x), inputs)}, {"vllm": 1}
    )
