"""A trainer's steps on a GPU, in bfloat16, beside plain torch, and TRL if it is installed."""

import functools
import importlib.util

import pytest
import torch
from support.timing import measure
from torch.nn.functional import cross_entropy, kl_div, linear

import logitkit as lk

MOST_BYTES = 256e6
TRL_CHUNKS = (8192, 16_384, 32_768)


@pytest.fixture
def trl(device):
    is_usable = device.type == "cuda" and importlib.util.find_spec("trl")
    return importlib.import_module("trl.kernels") if is_usable else None


@pytest.fixture
def race(record, pytestconfig, capsys, device, request):
    is_timed = device.type == "cuda" and not pytestconfig.getoption("benchmark_disable")

    def run(contenders, leaves=(), seconds=None, goals=None):
        def step(call):
            found = call()
            return torch.autograd.grad(found.sum(), leaves) if leaves else found

        found = {
            name: measure(lambda c=call: step(c), device, 9) for name, call in contenders.items()
        }
        if not is_timed:
            return
        times = {name: taken for name, (taken, _) in found.items()}
        record(
            times | ({"goal": seconds} if seconds else {}),
            goals or ({"goal": 1} if seconds else {}),
        )
        beyond = {name: size - sum(x.nbytes for x in leaves) for name, (_, size) in found.items()}
        with capsys.disabled():
            cells = [f"{name} {size / 1e6:.0f} MB" for name, size in beyond.items()]
            missed = "MISSED" * (beyond["logitkit"] > MOST_BYTES)
            print(f"\n{request.node.name}: beyond the gradients", *cells, missed)

    run.positions, run.tokens = (4096, 151_936) if is_timed else (4, 512)
    run.targets = torch.arange(run.positions, device=device) * 37 % run.tokens
    run.normal = lambda *shape, scale=1: (
        torch.randn(shape, device=device, dtype=torch.bfloat16).mul_(scale).requires_grad_()
    )
    return run


def test_logprob_and_entropy(race, trl):
    x = race.normal(race.positions, race.tokens, scale=3).detach()

    def plain():
        log_p = x.log_softmax(-1, dtype=torch.float32)
        return log_p.gather(-1, race.targets[:, None]), -(log_p.exp() * log_p).sum(-1)

    contenders = {"logitkit": lambda: lk.nll(x, race.targets, return_entropy=True)}
    if trl:
        contenders["trl"] = lambda: trl.selective_log_softmax_and_entropy(x, race.targets)
    race(contenders | {"torch": plain}, seconds=0.48e-3)


def test_logprob_with_backward(race, trl):
    x = race.normal(race.positions, race.tokens, scale=3)
    contenders = {
        "logitkit": lambda: lk.nll(x, race.targets),
        "torch": lambda: cross_entropy(x.float(), race.targets, reduction="none"),
    }
    if trl:
        contenders["trl"] = lambda: trl.selective_log_softmax_and_entropy(x, race.targets)[0]
    race(contenders, [x], 1.35e-3)


def test_divergence_with_backward(race):
    teacher, x = (race.normal(race.positions, race.tokens, scale=3) for _ in range(2))

    def plain():
        log_p, log_q = (each.log_softmax(-1, dtype=torch.float32) for each in (teacher.detach(), x))
        return kl_div(log_q, log_p, reduction="none", log_target=True).sum(-1)

    race({"logitkit": lambda: lk.kl_divergence(teacher.detach(), x), "torch": plain}, [x])


@pytest.mark.parametrize(("features", "seconds"), [(896, 7.5e-3), (4096, 30e-3)])
@pytest.mark.parametrize("work", ["dense", "support"])
def test_head_with_backward(race, trl, device, work, features, seconds):
    hidden = race.normal(race.positions, features)
    weight = race.normal(race.tokens, features, scale=3 / features**0.5)
    head, targets = lk.Head(weight), race.targets
    support = torch.randint(race.tokens, (race.positions, 32), device=device)
    support[:, 0] = targets
    contenders = {
        "support": lambda: head.nll(hidden, targets, support=support),
        "dense": lambda: head.nll(hidden, targets),
        "torch": lambda: cross_entropy(linear(hidden, weight).float(), targets, reduction="none"),
    }
    peer = "torch" if work == "dense" else "dense"
    goals = {"seconds": seconds} if work == "dense" else {"goals": {"dense": 10}}
    chosen = {"logitkit": contenders[work], peer: contenders[peer]}

    def with_trl(chunk):
        options = None, 1.0, (), support if work == "support" else None
        return trl.ChunkedLogProbFunction.apply(
            hidden, weight, None, targets, 1.0, chunk, *options
        )[0]

    chosen |= {f"trl {chunk}": functools.partial(with_trl, chunk) for chunk in TRL_CHUNKS if trl}
    race(chosen, [hidden, weight], **goals)
