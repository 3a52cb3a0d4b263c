"""Heads whose weights lie on a device."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from gpu.engines import OnHost, load, model_on, never_waiting
from numpy.testing import assert_allclose, assert_array_equal
from support.device import put
from support.heads import FEATURES, exact_arrays, tiny_tiles

import logitkit as lk
from logitkit.kernels import to_host

WEIGHT, BIAS, HIDDEN, TARGETS = exact_arrays()
LOGITS = HIDDEN @ WEIGHT.T + BIAS


@pytest.fixture(autouse=True, params=[nullcontext, tiny_tiles])
def tiling(request):
    with request.param():
        yield


@pytest.mark.parametrize(
    ("dtype", "softcap"), [(torch.float32, 4.0), (torch.float16, None), (torch.bfloat16, 4.0)]
)
def test_results_equal_the_hosts_and_nothing_waits(device, dtype, softcap):
    weight, bias, hidden = (put(each).to(dtype) for each in (WEIGHT, BIAS, HIDDEN))
    head, targets = lk.Head(weight, bias=bias, softcap=softcap), put(TARGETS)
    noise = {"top_p": 0.9, "seed": 3, "step": 1}
    with never_waiting(device):
        found = [head.argmax(hidden), head.sample(hidden, **noise), *head.top_logprobs(hidden, 5)]
        found += [head.nll(hidden, targets), head.logits(hidden)]
    assert all(each.device == weight.device for each in found)
    tokens, draws, ids, logprobs, losses, logits = map(to_host, found)
    assert_array_equal(tokens, LOGITS.argmax(-1))
    assert_array_equal(draws, lk.sample(LOGITS, softcap=softcap, **noise))
    expected = lk.top_logprobs(LOGITS, 5, softcap=softcap)
    assert_array_equal(ids, expected[0])
    assert_allclose(logprobs, expected[1], atol=2e-5)
    assert_allclose(losses, lk.nll(LOGITS, TARGETS, softcap=softcap), atol=2e-5)
    assert_allclose(logits, lk.softcap(LOGITS, softcap) if softcap else LOGITS, rtol=1e-6)


def test_settings_by_row_from_either_side(device):
    head, hidden = lk.Head(put(WEIGHT), bias=put(BIAS)), put(HIDDEN)
    settings = {"seed": TARGETS, "top_k": TARGETS % 9, "mask": LOGITS < 6}
    expected = lk.sample(LOGITS, step=2, **settings)
    for move in (put, np.asarray):
        moved = {name: move(value) for name, value in settings.items()}
        assert_array_equal(to_host(head.sample(hidden, step=2, **moved)), expected)


def test_a_bad_position_is_marked(device):
    gain, hidden = np.full(FEATURES, 2, np.float32), HIDDEN.copy()
    hidden[2, 4, 0] = np.nan
    found = lk.Head(put(WEIGHT), put(gain)).nll(put(hidden), TARGETS)
    expected = lk.Head(WEIGHT, gain).nll(hidden, TARGETS, errors="mark")
    assert np.isnan(expected).sum() == 1
    assert_allclose(to_host(found), expected, atol=1e-3)


def test_a_model_and_its_scores(device):
    model = model_on(device, "gemma2", head_dim=8, final_logit_softcapping=3.0)
    ids = torch.arange(20, 260, 10, device=device)
    with torch.no_grad():
        output = model(ids[None], output_hidden_states=True)
    logits = lk.Head(model).logits(output.hidden_states[-1], normalized=True)
    torch.testing.assert_close(logits, output.logits, atol=1e-4, rtol=0)
    engine = load(model)
    assert engine.output_head() is not None
    found, expected = (
        lk.score(each, ids.tolist(), top=3) for each in (engine, load(model, OnHost))
    )
    assert_allclose(found.nll, expected.nll, atol=1e-4)
    assert_array_equal(found.ranks, expected.ranks)
    assert_array_equal(found.top_ids, expected.top_ids)
