"""Gradients on the CPU, and what has none."""

import pickle

import pytest
import torch
from support.gradients import FUNCTIONS, TOLERANCES, Gradients, assert_same, logits, normal
from support.isas import each_isa

import logitkit as lk

pytestmark = pytest.mark.model


@pytest.fixture
def place():
    return "cpu"


class TestOnTheCpu(Gradients):
    pass


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_every_instruction_set(dtype):
    for _ in each_isa():
        assert_same(*FUNCTIONS["both"], [logits(30_001)], "cpu", dtype)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_gradients_round_as_torch_does(dtype):
    upstream = (normal(4000) * 10 ** torch.linspace(-10, 6, 4000)).float()
    upstream[:3] = torch.tensor([torch.inf, torch.nan, 65_520])
    x = torch.zeros(4000, dtype=dtype, requires_grad=True)
    lk.softcap(x, 1.0).backward(upstream)
    torch.testing.assert_close(x.grad, upstream.to(dtype), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: lk.top_k(x, 2),
        lambda x: lk.filter_logits(x, top_k=2),
        lambda x: lk.filter_logits(x.detach(), logit_bias={3: x[0, 0]}),
        lambda x: lk.Sampler().filter_logits(x[0]),
        lambda x: lk.nll(lk.Rows(x)[:1], [0]),
        lambda x: lk.entropy(lk.Rows.merged([x, x])),
        lambda x: lk.entropy(x.detach(), temperature=x[:, 0].abs()),
        lambda x: lk.entropy(x, temperature=[x[0, 0].abs(), 1.0]),
        lambda x: lk.entropy(x.detach(), logit_bias={3: x[0, 0]}),
        lambda x: lk.Head(x.detach()).nll(x.detach(), [0, 1], temperature=x[0, 0].abs()),
        lambda x: lk.merge([x.detach(), x.detach()], x[:, 0]),
        lambda x: lk.Head(x.detach().numpy()).nll(x, [0, 1]),
    ],
)
def test_what_has_no_gradient_raises(call):
    x = normal(2, 5).requires_grad_()
    with pytest.raises(RuntimeError, match="has no gradient"):
        call(x)
    with torch.no_grad():
        call(x)


def test_tokens_need_no_gradient_and_a_second_one_is_refused():
    x = normal(2, 5).requires_grad_()
    assert lk.sample(x, temperature=0).tolist() == lk.argmax(x).tolist() == x.argmax(-1).tolist()
    assert lk.Head(x).argmax(x).tolist() == (x @ x.T).argmax(-1).tolist()
    (first,) = torch.autograd.grad(lk.entropy(x).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        first.sum().backward()
    with pytest.raises(ValueError, match="out cannot be used with a gradient"):
        lk.log_softmax(x, out=torch.empty_like(x))
    assert pickle.loads(pickle.dumps(lk.nll)) is lk.nll


def test_forward_mode_is_refused():
    x = normal(2, 5)
    with pytest.raises(RuntimeError, match="entropy has no forward-mode gradient"):
        torch.func.jvp(lk.entropy, (x,), (x,))


def test_a_head_sees_replaced_data():
    weight, hidden = torch.nn.Parameter(normal(9, 4)), normal(3, 4)
    head = lk.Head(weight)
    weight.data = normal(9, 4, seed=1)
    with torch.no_grad():
        torch.testing.assert_close(head.logits(hidden), hidden @ weight.T)


def test_a_heads_logits_ignore_autocast_with_a_gradient_too():
    weight, hidden = normal(9, 4).float().requires_grad_(), normal(3, 4).float()
    with torch.autocast("cpu"):
        found = lk.Head(weight).logits(hidden)
    torch.testing.assert_close(found, hidden @ weight.T)


def test_compiled_settings_may_vary():
    x, weight = normal(2, 5).requires_grad_(), normal(9, 5)
    head = lk.Head(weight, softcap=3.0)

    def work(x, temperature):
        return lk.entropy(x, temperature=temperature) + head.entropy(x, temperature=temperature)

    compiled = torch.compile(work, fullgraph=True, backend="aot_eager")
    for temperature in 0.7, 0.8, 0.9:
        torch.testing.assert_close(compiled(x, temperature), work(x, temperature))


def test_a_head_follows_its_weights_as_they_are_trained():
    weight, gain, bias = (normal(*shape).requires_grad_() for shape in [(9, 4), (4,), (9,)])
    head, hidden = lk.Head(weight.float(), gain, bias=bias, norm_offset=1), normal(3, 4).float()
    with torch.no_grad():
        gain += 1
        bias *= 2
        fresh = lk.Head(weight.float(), gain, bias=bias, norm_offset=1)
        torch.testing.assert_close(head.logits(hidden), fresh.logits(hidden))
