"""The kernels that give values, beside torch and NumPy."""

import ml_dtypes
import numpy as np
import peers
import pytest
import torch
from workbench import WIDTHS, fresh, fresh_rows, wide_goals

import logitkit as lk


def nll(x, t):
    target = torch.tensor(7)
    return (
        lambda: lk.nll(x, 7),
        lambda: torch.nn.functional.cross_entropy(t, target),
        lambda: peers.numpy_logsumexp(x) - x[7],
    )


def top_logprobs(x, t):
    def with_numpy():
        ids, values = peers.numpy_top_k(x, 5)
        return ids, values - peers.numpy_logsumexp(x)

    return lambda: lk.top_logprobs(x, 5), lambda: t.log_softmax(-1).topk(5), with_numpy


def top_k(x, t):
    return lambda: lk.top_k(x, 40), lambda: t.topk(40), lambda: peers.numpy_top_k(x, 40)


def softcap(x, t):
    return (
        lambda: lk.softcap(x, 30.0),
        lambda: t.mul(1 / 30).tanh_().mul_(30),
        lambda: peers.numpy_softcap(x, 30.0),
    )


def log_softmax(x, t):
    return (
        lambda: lk.log_softmax(x),
        lambda: t.log_softmax(-1),
        lambda: x - peers.numpy_logsumexp(x),
    )


def filter_logits(x, t):
    def with_numpy():
        return np.where(x < np.partition(x, -40)[-40], np.float32(-np.inf), x)

    return (
        lambda: lk.filter_logits(x, top_k=40),
        lambda: t.masked_fill(t < t.topk(40).values[-1], -np.inf),
        with_numpy,
    )


GOALS = {nll: 3, top_logprobs: 5, top_k: 10, softcap: 4, log_softmax: 1, filter_logits: 1}


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("work", GOALS)
def test_float32(race, work, width):
    x, refreshes = fresh("real", width)
    contenders = dict(zip(["logitkit", "torch", "numpy"], work(x, peers.tensor_of(x)), strict=True))
    goals = wide_goals(width, {"best": GOALS[work]})
    race({**contenders, "read": peers.plain_read(x)}, refreshes, goals)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
@pytest.mark.parametrize("work", GOALS)
def test_other_types(race, work, dtype):
    x, refreshes = fresh("real", 151_936, dtype)
    ours, with_torch, _ = work(x, peers.tensor_of(x))
    race({"logitkit": ours, "torch": with_torch, "read": peers.plain_read(x)}, refreshes)


@pytest.mark.parametrize("width", WIDTHS)
def test_merge_of_3(race, width):
    rows, refreshes = fresh_rows(3, width)
    tensors, weights = [peers.tensor_of(row) for row in rows], [0.5, 0.3, 0.2]
    contenders = {
        "logitkit": lambda: lk.merge(rows, weights),
        "torch": lambda: peers.torch_merge(tensors, weights),
        "numpy": lambda: peers.numpy_merge(rows, weights),
        "read": peers.plain_read(*rows),
    }
    race(contenders, refreshes, wide_goals(width, {"best": 1.5}))
