"""Hypothesis strategies for rows and settings, skewed to the edges."""

import os

import ml_dtypes
import numpy as np
from hypothesis import HealthCheck, settings, strategies as st

# A longer, unseeded hunt: LOGITKIT_EXAMPLES=20000 pytest tests/kernels
_LONG_RUN = int(os.environ.get("LOGITKIT_EXAMPLES", "0"))
_EXAMPLES = 50 if "LOGITKIT_QUICK" in os.environ else 300
seeded = settings(
    max_examples=_LONG_RUN or _EXAMPLES,
    derandomize=not _LONG_RUN,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)

DTYPES = [np.float32, np.float16, ml_dtypes.bfloat16, np.float64]
EDGES = [1, 2, 3, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 6144]

SHAPES = {
    "normal": lambda rng, n: rng.normal(size=n),
    "peaked": lambda rng, n: rng.gumbel(size=n) * 2 + 12 * (rng.random(n) < 4 / n),
    "zipf": lambda rng, n: 9 - 1.3 * np.log1p(np.arange(n)) + rng.normal(size=n),
    "tied": lambda rng, n: rng.integers(-2, 3, n).astype(float),
    "equal": lambda rng, n: np.full(n, rng.normal()),
    "zeros": lambda rng, n: rng.choice([0.0, -0.0], n),
    "rising": lambda rng, n: np.sort(rng.normal(size=n)),
    "falling": lambda rng, n: -np.sort(rng.normal(size=n)),
    "close": lambda rng, n: 1 + rng.integers(0, 9, n) * 2.0 ** -rng.choice([10, 23, 26, 50]),
    "spread": lambda rng, n: rng.normal(size=n) * 10.0 ** rng.integers(-45, 40, n),
}


@st.composite
def generators(draw):
    return np.random.default_rng(draw(st.integers(0, 2**32)))


@st.composite
def widths(draw):
    near_edge = st.builds(int.__add__, st.sampled_from(EDGES), st.integers(-1, 1))
    return max(1, draw(near_edge | st.integers(1, 7000)))


@st.composite
def rows(draw, width=None, dtypes=DTYPES):
    """A row with at least one finite logit."""
    rng, width = draw(generators()), width or draw(widths())
    dtype = draw(st.sampled_from(dtypes))
    limit = float(ml_dtypes.finfo(dtype).max)
    x = SHAPES[draw(st.sampled_from(list(SHAPES)))](rng, width)
    x = x * draw(st.sampled_from([1, 1, 1, 1, 4, 30, 1e-3, 1e-41, 1e4, 1e37, 1e200]))
    x = np.clip(x + draw(st.sampled_from([0, 0, 0, 20, -50, 430])), -limit * 0.99, limit)
    banned = rng.random(width) < draw(st.sampled_from([0, 0, 0, 0.02, 0.5, 0.99]))
    banned[rng.integers(width)] = False
    x[banned] = draw(st.sampled_from([-np.inf, -np.inf, -limit]))
    return x.astype(dtype)


def pack(flags):
    padded = np.concatenate([flags, np.zeros(-len(flags) % 32, bool)])
    return np.packbits(padded, bitorder="little").view(np.int32)


def rarely(strategy):
    return st.integers(0, 2).flatmap(lambda roll: strategy if roll == 2 else st.none())


@st.composite
def adjustments(draw, width):
    rng = draw(generators())
    caps = st.sampled_from([30.0, 50.0, 1.0, 2.5, 1e-3, 1e5, 1e-40, 1e200])
    chosen = {"softcap": draw(rarely(caps)), "vocab_size": draw(rarely(st.integers(1, width)))}
    if count := draw(rarely(st.sampled_from([1, 3, 70, width]))):
        offsets = [0.0, 1.0, -1.0, 2.5, -7.25, 14.0, 1e-9, 100.0, -np.inf, rng.normal()]
        ids = rng.integers(width, size=count).tolist()
        chosen["logit_bias"] = dict(zip(ids, rng.choice(offsets, count).tolist(), strict=True))
    if share := draw(rarely(st.sampled_from([0.02, 0.5, 0.98]))):
        flags = rng.random(width) < share
        flags[rng.integers(chosen["vocab_size"] or width)] = True
        chosen["mask"] = draw(st.sampled_from([flags, pack(flags)]))
    return {name: value for name, value in chosen.items() if value is not None}


warm_temperatures = st.floats(0.2, 3) | st.sampled_from(
    [1.0, 1.0, 0.8, 0.05, 1e-4, 1e-7, 1e-38, 1e-46, 5e-324, 100.0, 1e20, 1e300]
)
shares = st.floats(0, 1) | st.sampled_from([0.5, 0.9, 0.95, 0.05, 0.25, 1e-3, 1e-8, 1 - 1e-12])
uniforms = shares.map(lambda u: min(u, 1 - 2**-53))


@st.composite
def cuts(draw, width):
    chosen = {
        "temperature": 0.0 if draw(st.integers(0, 15)) == 15 else draw(warm_temperatures),
        "top_k": draw(rarely(st.integers(-1, 70) | st.integers(1, width + 1))),
        "top_p": draw(st.none() | shares),
        "min_p": draw(rarely(shares)),
        "temperature_last": draw(st.booleans()),
    }
    return {name: value for name, value in chosen.items() if value is not None}


noises = st.fixed_dictionaries(
    {
        "seed": st.integers(0, 2**64 - 1),
        "step": st.integers(0, 2**32 - 9),
        "sequence": st.integers(0, 2**32 - 1),
    }
)
