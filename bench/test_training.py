"""A trainer's steps on the CPU, beside plain torch."""

import numpy as np
import pytest
import torch
from rows import rows_of
from torch.nn.functional import cross_entropy

import logitkit as lk


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(32, 50_304), (512, 50_304), (256, 151_936)], ids=str)
def test_nll_with_backward(race, benchmark, shape, dtype):
    positions, width = (2, shape[1]) if benchmark.disabled else shape
    rows = np.resize(rows_of("held_out", width), (positions, width))
    x, targets = torch.from_numpy(rows).to(dtype).requires_grad_(), torch.arange(positions)
    contenders = {
        "logitkit": lambda: torch.autograd.grad(lk.nll(x, targets).sum(), x),
        "torch": lambda: torch.autograd.grad(cross_entropy(x, targets, reduction="sum"), x),
    }
    race(contenders, goals={"torch": 3})
