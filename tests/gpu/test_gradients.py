"""The CUDA kernels' gradients."""

import pytest
import torch
from support.gradients import Gradients, both, normal

import logitkit as lk
from logitkit.kernels._arrays import set_launch_shape


@pytest.fixture
def place(device):
    return device


class TestOnDevice(Gradients):
    pass


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("width", [5, 20_003])
def test_a_batch_that_is_streamed(device, dtype, width):
    x = (4 * normal(7, 20_008) - 50).to(dtype)
    x[:, 2], x[3, 1], x[4, width - 1], x[5] = -torch.inf, torch.nan, torch.inf, -torch.inf
    targets = torch.tensor([width - 1, -100, 2, 0, 0, 0, width])
    set_launch_shape(1)
    settings = {"temperature": 0.7, "vocab_size": width, "return_entropy": True}
    found = torch.stack(lk.nll(x.to(device), targets.to(device), **settings)).cpu()
    wanted = both(x[:3, :width].double() / 0.7, targets[:3])
    torch.testing.assert_close(found[:, :3], wanted, atol=1e-5, rtol=0)
    assert found[:, 3:].isnan().all()
