"""The kernels that give values, beside torch and NumPy."""

import peers
import pytest
from features import entropy, filter_logits, log_softmax, nll, softcap, top_k, top_logprobs
from results import FAR_AHEAD
from workbench import WIDTHS, fresh, fresh_rows, wide_goals

import logitkit as lk

GOALS = {
    nll: 6,
    entropy: 6,
    top_logprobs: 6,
    top_k: 10,
    softcap: 4,
    log_softmax: 1,
    filter_logits: 1,
}
SUMS = (nll, entropy, top_logprobs)


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("work", GOALS)
def test_float32(race, work, width):
    x, refreshes = fresh("real", width)
    goals = wide_goals(width, {"best": GOALS[work]} | ({"read": 1 / 3} if work in SUMS else {}))
    race(work(x) | {"read": peers.plain_read(x)}, refreshes, goals)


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
    race(contenders, refreshes, wide_goals(width, {FAR_AHEAD: 1}))
