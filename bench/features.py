"""Each kernel beside its peers. A function binds one row or a batch, and returns calls to time."""

import functools
import itertools

import numpy as np
import peers
import torch
from peers import tensor_of
from workbench import DEFAULT, history

import logitkit as lk

CHAINS = {"default": DEFAULT, "temperature": {"temperature": 0.8}, "top_p": {"top_p": 0.95}}
PENALTIES = {"repetition_penalty": 1.1, "frequency_penalty": 0.1, "presence_penalty": 0.1}
STAGES = {
    "penalties": PENALTIES,
    "dry": {"dry_multiplier": 0.8},
    "xtc": {"xtc_probability": 0.5},
    "typical": {"typical_p": 0.9},
    "n_sigma": {"top_n_sigma": 2.0},
    "min_keep": {"top_p": 0.9, "min_keep": 5},
    "dynatemp": {"dynatemp_range": 0.5},
    "mirostat_1": {"mirostat": 1},
    "mirostat_2": {"mirostat": 2},
    "adaptive": {"adaptive_target": 0.5},
}
STAGES_OF_TRANSFORMERS = {
    "top_h": {"top_h": 0.4},
    "epsilon": {"epsilon_cutoff": 3e-4},
    "eta": {"eta_cutoff": 3e-4},
}


def draws(x, settings):
    steps = itertools.count()
    return lambda: lk.sample(x, seed=1, step=next(steps), **settings)


def started(prompt, preset="llama.cpp", **settings):
    sampler = lk.Sampler(1, preset, **settings)
    sampler.reset(prompt)
    return sampler


def sample(x, settings):
    return {
        "logitkit": draws(x, settings),
        "llama.cpp": peers.row_by_row(x, peers.llama_chain, **settings),
        "numpy": peers.row_by_row(x, peers.numpy_chain, **settings),
    }


def stage(x, settings):
    """Through a Sampler, after 500 tokens."""
    prompt = [token % x.shape[-1] for token in history(500)]
    if any(each.keys() & settings.keys() for each in STAGES_OF_TRANSFORMERS.values()):
        preset, peer = "transformers", peers.transformers_chain(x, **settings)
    else:
        preset = "llama.cpp"
        peer = peers.row_by_row(x, peers.llama_chain, prompt=prompt, **settings)
    if x.ndim == 1:
        ours = functools.partial(started(prompt, preset, **settings).sample, x)
    else:
        ours = functools.partial(
            lk.sample_batch, [started(prompt, preset, **settings) for _ in x], x
        )
    return {"logitkit": ours, preset: peer}


def values(contenders):
    """`contenders(array, tensor)` gives ours, torch's and NumPy's. NumPy emulates half floats."""

    @functools.wraps(contenders)
    def bind(x):
        names = ["logitkit", "torch", "numpy"][: 2 if x.itemsize == 2 else 3]
        return dict(zip(names, contenders(x, tensor_of(x)), strict=False))

    return bind


@values
def argmax(x, t):
    return lambda: lk.argmax(x), lambda: t.argmax(-1), lambda: x.argmax(-1)


@values
def nll(x, t):
    targets = torch.full(x.shape[:-1], 7)
    own = targets.numpy() if x.ndim > 1 else 7
    return (
        lambda: lk.nll(x, own),
        lambda: torch.nn.functional.cross_entropy(t, targets, reduction="none"),
        lambda: peers.numpy_logsumexp(x) - x[..., 7:8],
    )


@values
def entropy(x, t):
    def with_torch():
        logs = t.log_softmax(-1)
        return -logs.exp().mul_(logs).sum(-1)

    return lambda: lk.entropy(x), with_torch


@values
def top_logprobs(x, t):
    def with_numpy():
        ids, best = peers.numpy_top_k(x, 5)
        return ids, best - peers.numpy_logsumexp(x)

    return lambda: lk.top_logprobs(x, 5), lambda: t.log_softmax(-1).topk(5), with_numpy


@values
def top_k(x, t):
    return lambda: lk.top_k(x, 40), lambda: t.topk(40), lambda: peers.numpy_top_k(x, 40)


@values
def softcap(x, t):
    return (
        lambda: lk.softcap(x, 30.0),
        lambda: t.mul(1 / 30).tanh_().mul_(30),
        lambda: peers.numpy_softcap(x, 30.0),
    )


@values
def log_softmax(x, t):
    return (
        lambda: lk.log_softmax(x),
        lambda: t.log_softmax(-1),
        lambda: x - peers.numpy_logsumexp(x),
    )


@values
def filter_logits(x, t):
    def with_numpy():
        return np.where(x < np.partition(x, -40)[..., -40, None], x.dtype.type(-np.inf), x)

    return (
        lambda: lk.filter_logits(x, top_k=40),
        lambda: t.masked_fill(t < t.topk(40).values[..., -1:], -np.inf),
        with_numpy,
    )


@values
def merge(x, t):
    """Of the row's three thirds."""
    third, weights = x.shape[-1] // 3, [0.5, 0.3, 0.2]
    rows, tensors = ([a[..., i * third : (i + 1) * third] for i in range(3)] for a in (x, t))
    return (
        lambda: lk.merge(rows, weights),
        lambda: peers.torch_merge(tensors, weights),
        lambda: peers.numpy_merge(rows, weights),
    )


VALUES = [argmax, nll, entropy, top_logprobs, top_k, softcap, log_softmax, filter_logits, merge]
KERNELS = {name: functools.partial(sample, settings=each) for name, each in CHAINS.items()}
KERNELS |= {each.__name__: each for each in VALUES}
