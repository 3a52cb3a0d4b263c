"""The CPU's property tests against the reference, with every kernel call made on the device."""

import importlib.util
import itertools
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from support.device import put

import logitkit as lk
from logitkit import kernels
from logitkit.kernels._arrays import set_launch_shape

SHAPES = itertools.cycle([(0, False), (1, False), (4, False), (16, False), (2, True)])
MASK_IS_ON_DEVICE = itertools.cycle([True, False])


def each_shape():
    set_launch_shape(*(shape := next(SHAPES)))
    yield shape


def moved(logits):
    if isinstance(logits, list):
        return [moved(each) for each in logits]
    return put(logits) if isinstance(logits, np.ndarray) else logits


def through_device(kernel):
    def call(logits, *arguments, **settings):
        if "mask" in settings and next(MASK_IS_ON_DEVICE):
            settings["mask"] = put(settings["mask"])
        found = kernel(moved(logits), *arguments, **settings)
        parts = found if isinstance(found, tuple) else (found,)
        assert all(map(kernels.on_device, parts))
        parts = tuple(kernels.to_host(part)[()] for part in parts)
        return parts if isinstance(found, tuple) else parts[0]

    return call


NAMES = (
    "sample filter_logits argmax top_k top_logprobs logsumexp entropy nll log_softmax softcap merge"
)
ON_DEVICE = SimpleNamespace(
    **{name: through_device(getattr(lk, name)) for name in NAMES.split()},
    Rows=SimpleNamespace(
        merged=lambda rows, *rest, **given: lk.Rows.merged(moved(rows), *rest, **given)
    ),
    LogitsError=lk.LogitsError,
)

_spec = importlib.util.spec_from_file_location(
    "contract_on_device", Path(__file__).parents[1] / "kernels" / "test_contract.py"
)
_module = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(_module)
vars(_module).update(
    lk=ON_DEVICE, each_isa=each_shape, report_tokens=through_device(kernels.report_tokens)
)
globals().update({name: test for name, test in vars(_module).items() if name.startswith("test_")})


@pytest.fixture(autouse=True)
def quietly_on_device(device):
    with np.errstate(all="ignore"):
        yield
