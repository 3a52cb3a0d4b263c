"""Every kernel and stage on many shapes and kinds of rows, and each way in."""

import functools
import subprocess
import sys
import timeit

import features
import ml_dtypes
import numpy as np
import peers
import pytest
from features import CHAINS, KERNELS, STAGES, STAGES_OF_TRANSFORMERS
from results import FAR_AHEAD
from workbench import fresh

# The kind of row, the batch, the width and the dtype.
SHAPES = [
    *((kind, 1, width, np.float32) for kind in ("real", "flat") for width in (1000, 32_000, 10**6)),
    ("real", 1, 151_936, np.float32),
    ("flat", 1, 151_936, np.float32),
    ("held_out", 1, 50_304, np.float32),
    *(("real", 1, 151_936, dtype) for dtype in (np.float16, ml_dtypes.bfloat16, np.float64)),
    ("real", 32, 151_936, np.float32),
]
ALL_STAGES = STAGES | STAGES_OF_TRANSFORMERS


def each_shape(largest_batch):
    shapes = [*SHAPES, ("real", largest_batch, 32_000, np.float32)]
    names = [f"{kind}-{batch}x{width}-{dtype.__name__}" for kind, batch, width, dtype in shapes]
    return pytest.mark.parametrize("shape", shapes, ids=names)


@pytest.fixture
def race_on(race, benchmark, shape):
    def run(bind):
        kind, batch, width, dtype = shape
        if benchmark.disabled:
            batch, width = min(batch, 2), min(width, 4000)
        x, refreshes = fresh(kind, width, dtype, batch, inputs=8)
        goals = {FAR_AHEAD: 1} if width >= 32_000 else {}
        race(bind(x) | {"read": peers.plain_read(x)}, refreshes, goals)

    return run


@each_shape(1024)
@pytest.mark.parametrize("kernel", KERNELS)
def test_kernel(race_on, kernel):
    race_on(KERNELS[kernel])


@each_shape(64)  # The peers would take seconds on more.
@pytest.mark.parametrize("stage", ALL_STAGES)
def test_sampler(race_on, stage):
    """With top-k off, which is the hard case."""
    race_on(functools.partial(features.stage, settings={"top_k": 0} | ALL_STAGES[stage]))


@pytest.mark.parametrize("width", [1000, 32_000, 151_936])
@pytest.mark.parametrize("chain", CHAINS)
def test_c(race, chain, width):
    x, refreshes = fresh("real", width)
    contenders = {
        "logitkit": peers.own_c_sampler(x, **CHAINS[chain]),
        "llama.cpp": peers.llama_chain(x, **CHAINS[chain]),
        "read": peers.plain_read(x),
    }
    race(contenders, refreshes, {FAR_AHEAD: 1})


def python(*arguments):
    command = [sys.executable, *arguments]
    return functools.partial(subprocess.run, command, check=True, capture_output=True)


def test_import(record):
    """Over NumPy's."""
    code = "import numpy, time; t = time.time(); import logitkit; print(time.time() - t)"
    seconds = np.median([float(python("-c", code)().stdout) for _ in range(5)])
    record({"logitkit": seconds, "goal": 0.02}, {"goal": 1})


def test_help(record):
    seconds = np.median(timeit.repeat(python("-m", "logitkit", "--help"), number=1))
    record({"logitkit": seconds, "goal": 0.3}, {"goal": 1})
