"""The CUDA kernels' gradients."""

import pytest
import torch
from support.gradients import Gradients, assert_same, both, divergence, normal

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


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("features", "step"), [(1048, 1), (13, 1), (24, 2)])
def test_products_with_listed_rows(device, dtype, features, step):
    from logitkit.kernels.autograd.listed import listed_product

    ids = torch.tensor([[0, 7, 7], [39, 7, 2], [5, 4, 7], [0, 0, 0], [1, 7, 38]])
    assert_same(
        lambda x, weight: listed_product(x[:, ::step], weight[:, ::step], ids.to(device)),
        lambda x, weight: (x[:, ::step] @ weight[:, ::step].T).gather(1, ids),
        [normal(5, features), normal(40, features, seed=1)],
        device,
        dtype,
    )


@pytest.mark.parametrize("teacher", [torch.float32, torch.float16], ids=str)
def test_a_divergence_of_two_types_in_several_stretches(device, teacher):
    p = (3 * normal(2, 82_003, seed=1)).to(teacher)
    assert_same(
        lambda q: lk.kl_divergence(p.to(device), q),
        lambda q: divergence(p.double(), q),
        [3 * normal(2, 82_003)],
        device,
        torch.bfloat16,
    )
