"""logitkit.distributed on device tensors: two gloo processes, and on a GPU one NCCL rank too."""

import numpy as np
import pytest
from support.device import HAS_GPU, emulator
from support.ranks import from_device, requests, started
from support.tolerance import assert_close

import logitkit as lk

WIDTH = 5000
LOGITS = np.random.default_rng(0).normal(size=(40, WIDTH)).astype(np.float16)
SET_UPS = [(2, "gloo"), (1, "nccl")] if HAS_GPU else [(2, "gloo")]


@pytest.fixture(scope="module", params=SET_UPS, ids=lambda set_up: set_up[1])
def ranks(request):
    if not HAS_GPU:
        emulator()  # built once, not by each rank
    with started(*request.param, on_device=True) as group:
        yield group


def call(ranks, name, logits, *arguments, edge=1234, **keywords):
    edges = [edge][: ranks.size - 1]
    return ranks.agreed(requests(name, logits, edges, *arguments, through=from_device, **keywords))


@pytest.mark.parametrize(
    "cuts",
    [
        {"temperature": 0},
        {"temperature": np.linspace(0, 2, 40)},
        {"top_k": 40, "top_p": 0.9, "min_p": 0.05},
        {"top_p": 0.6},
        {"min_p": 0.3, "softcap": 2.0, "mask": np.arange(WIDTH) >= 1234},
    ],
)
def test_sample(ranks, cuts):
    noise = {"seed": np.arange(40), "step": 3}
    wanted = lk.sample(LOGITS, **cuts, **noise)
    np.testing.assert_array_equal(call(ranks, "sample", LOGITS, **cuts, **noise), wanted)


@pytest.mark.parametrize("edge", [0, 1234])
def test_values(ranks, edge):
    logits, targets = LOGITS[:4], np.array([0, 1234, -100, 4999])
    np.testing.assert_array_equal(call(ranks, "argmax", logits, edge=edge), lk.argmax(logits))
    assert_close(call(ranks, "nll", logits, targets, edge=edge), lk.nll(logits, targets), 2e-5, 0)
    found = call(ranks, "top_logprobs", logits, 7, edge=edge)
    for ours, theirs in zip(found, lk.top_logprobs(logits, 7), strict=True):
        assert_close(ours, theirs, 2e-5, 0)


def test_errors_reach_every_rank(ranks):
    logits = LOGITS[:3].copy()
    logits[0, :1234], logits[2, 4000] = -np.inf, np.nan
    with pytest.raises(lk.LogitsError, match="row 2: a logit is NaN"):
        call(ranks, "sample", logits)
    marked = call(ranks, "argmax", logits, errors="mark")
    np.testing.assert_array_equal(marked, lk.argmax(logits, errors="mark"))
    with pytest.raises(ValueError, match="row 1: targets must be in"):
        call(ranks, "nll", logits, np.array([0, WIDTH, 0]))
