"""Head on a GPU, beside the bare product and torch's linear with cross_entropy."""

import pytest
import torch
from support.timing import measure
from torch.nn.functional import cross_entropy, linear

import logitkit as lk

MOST_BYTES = 128e6


@pytest.mark.parametrize("positions", [1, 8, 4096])
@pytest.mark.parametrize("features", [896, 4096])
def test_head_nll(record, pytestconfig, capsys, device, features, positions):
    tokens = 151_936
    is_timed = device.type == "cuda" and not pytestconfig.getoption("benchmark_disable")
    if not is_timed:
        tokens, features, positions = 512, features // 64, min(positions, 16)
    options = {"device": device, "dtype": torch.bfloat16}
    weight = torch.randn(tokens, features, **options).mul_(3 / features**0.5)
    hidden, out = torch.randn(positions, features, **options), weight.new_empty(positions, tokens)
    head, targets = lk.Head(weight), torch.arange(positions, device=device) * 37 % tokens
    contenders = {
        "logitkit": lambda: head.nll(hidden, targets),
        "product": lambda: torch.mm(hidden, weight.T, out=out),
        "torch": lambda: cross_entropy(linear(hidden, weight), targets, reduction="none"),
    }
    found = {name: measure(call, device, 9) for name, call in contenders.items()}
    if not is_timed:
        return
    goals = {"product": 1 / 1.15} if positions == 4096 else {}
    record({name: seconds for name, (seconds, _) in found.items()}, goals)
    with capsys.disabled():
        cells = [f"{name} {found[name][1] / 1e6:.1f} MB" for name in ("logitkit", "torch")]
        missed = "MISSED" * (found["logitkit"][1] > MOST_BYTES)
        print(f"\n{positions} x {features}: peak", *cells, missed)
