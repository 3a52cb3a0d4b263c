"""Head beside the bare product, and beside torch's linear with cross_entropy or argmax."""

import ctypes
import functools
import re
import statistics
import time
from contextlib import closing
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from rows import CAUSAL_MODEL, TEXT
from torch.nn.functional import cross_entropy, linear

import logitkit as lk

TOKENS, FEATURES = 151_936, 896  # Qwen2.5-0.5B's
MOST_BYTES = 128e6
DTYPES = {"numpy": torch.float32, "float32": torch.float32, "bfloat16": torch.bfloat16}


@functools.lru_cache(maxsize=1)
def weight_of(tokens, features, dtype):
    generator = torch.Generator().manual_seed(0)
    return (torch.randn(tokens, features, generator=generator) * 3 / features**0.5).to(dtype)


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure(call):
    """Seconds, and the growth of the peak resident memory (Linux with glibc)."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before, start = resident("VmRSS"), time.perf_counter()
    call()
    return time.perf_counter() - start, resident("VmHWM") - before


@pytest.fixture(autouse=True)
def all_cores(one_thread):
    """NumPy's BLAS takes them all."""
    lk.set_num_threads(None)
    torch.set_num_threads(lk.get_num_threads())


@pytest.fixture
def is_timed(pytestconfig):
    return not pytestconfig.getoption("benchmark_disable")


@pytest.fixture
def contenders(is_timed, weights, positions, method):
    tokens, features = (TOKENS, FEATURES) if is_timed else (2048, 8)
    weight = weight_of(tokens, features, DTYPES[weights])
    hidden, targets = torch.randn(positions, features).to(weight.dtype), torch.arange(positions)
    targets = targets * 37 % tokens
    ours = [each.numpy() if weights == "numpy" else each for each in (weight, hidden, targets)]
    head = lk.Head(ours[0])
    # The bare product is that of the weights' library, into memory that is already mapped.
    out = torch.zeros(positions, tokens, dtype=weight.dtype)
    if weights == "numpy":
        product = functools.partial(np.matmul, ours[1], ours[0].T, out=out.numpy())
    else:
        product = functools.partial(torch.mm, hidden, weight.T, out=out)
    if method == "nll":
        call = functools.partial(head.nll, *ours[1:])

        def peer():
            return cross_entropy(linear(hidden, weight), targets, reduction="none")
    else:
        call = functools.partial(head.argmax, ours[1])

        def peer():
            return linear(hidden, weight).argmax(-1)

    return {"logitkit": call, "product": product, "torch": peer}


@pytest.mark.parametrize("method", ["argmax", "nll"])
@pytest.mark.parametrize("positions", [1, 8])
@pytest.mark.parametrize("weights", DTYPES)
def test_head_few(race, contenders):
    race(contenders)


@pytest.mark.parametrize("method", ["argmax", "nll"])
@pytest.mark.parametrize("positions", [4096])
@pytest.mark.parametrize("weights", ["numpy", "float32"])  # Most CPUs emulate bfloat16, slowly.
def test_head_many(record, is_timed, capsys, contenders, weights, method):
    rounds = [{name: measure(each) for name, each in contenders.items()} for _ in range(3)]
    seconds = {name: statistics.median(each[name][0] for each in rounds) for name in contenders}
    peaks = {name: max(each[name][1] for each in rounds) for name in ("logitkit", "torch")}
    if not is_timed:
        return
    record(seconds, {"product": 1 / 1.15})
    with capsys.disabled():
        cells = [f"{name} {peak / 1e6:.0f} MB" for name, peak in peaks.items()]
        print(f"\n{method}, {weights}: peak", *cells, "MISSED" * (peaks["logitkit"] > MOST_BYTES))


def test_head_in_score(race, is_timed):
    """One pass of a real model, against the same engine made to give its own logits."""
    with closing(lk.load(CAUSAL_MODEL, engine="transformers")) as engine:
        tokens = engine.tokenize(TEXT * 8)[: 512 if is_timed else 8]

        def by_logits():
            with mock.patch.object(engine, "output_head", return_value=None):
                lk.score(engine, tokens)

        race({"logitkit": lambda: lk.score(engine, tokens), "own logits": by_logits})


@pytest.mark.parametrize("positions", [1, 8, 1024])
def test_head_of_gguf(race, is_timed, positions):
    with closing(lk.load(CAUSAL_MODEL, n_ctx=16)) as engine:
        head = lk.Head(engine.path)
    shape = positions if is_timed else 1, head.hidden_size
    hidden, targets = np.random.default_rng(0).standard_normal(shape, np.float32), range(shape[0])
    contenders = {
        "logitkit": lambda: head.nll(hidden, targets),
        "logits": lambda: head.logits(hidden),
        "opening": lambda: lk.Head(engine.path),
    }
    race(contenders)
