"""Arrays, settings and errors on the device."""

from pathlib import Path

import numpy as np
import pytest
import torch
from support.device import HAS_GPU, capturing, put

import logitkit as lk
from logitkit.kernels import on_device, report_tokens, to_host
from logitkit.kernels.devices import load_backend

pytestmark = pytest.mark.usefixtures("device")

LOGITS = (np.random.default_rng(0).normal(size=(2, 3, 300)) * 3).astype(np.float32)
ROWS = LOGITS.reshape(6, 300)


def assert_same(found, wanted):
    assert on_device(found)
    found, wanted = to_host(found), np.asarray(wanted)
    assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
    np.testing.assert_allclose(found, wanted, atol=2e-5)


CALLS = {
    "sample": lambda x: lk.sample(x, top_p=0.9, seed=1, step=2),
    "argmax": lk.argmax,
    "ids": lambda x: lk.top_k(x, 4)[0],
    "values": lambda x: lk.top_logprobs(x, 4)[1],
    "none": lambda x: lk.top_k(x, 0)[1],
    "logsumexp": lk.logsumexp,
    "entropy": lk.entropy,
    "filter_logits": lambda x: lk.filter_logits(x, top_k=7),
    "log_softmax": lk.log_softmax,
    "softcap": lambda x: lk.softcap(x, 2.0),
    "merge": lambda x: lk.merge([x, x * 2], [1.5, -0.5]),
    "mixture": lambda x: lk.merge([x, x * 2], mode="probs"),
}
VIEWS = {
    "whole": lambda x: x,
    "one row": lambda x: x[1, 2],
    "last position": lambda x: x[:, -1],
    "uneven": lambda x: x[:, :-1],
    "unaligned": lambda x: x[..., 1:],
    "strided tokens": lambda x: x[..., ::3],
    "no rows": lambda x: x[:0],
}


@pytest.mark.parametrize("view", VIEWS)
def test_every_kernel_reads_every_layout(view):
    on_gpu = put(LOGITS)
    for call in CALLS.values():
        assert_same(call(VIEWS[view](on_gpu)), call(VIEWS[view](LOGITS)))
    np.testing.assert_array_equal(to_host(on_gpu), LOGITS)


@pytest.mark.parametrize("bad", [np.nan, np.inf, "empty"])
@pytest.mark.parametrize("name", CALLS)
def test_a_bad_row_is_marked_and_spares_the_others(name, bad):
    logits = ROWS[:3].copy()
    if bad == "empty":
        logits[1] = -np.inf
    else:
        logits[1, 277] = bad
    found, sound = to_host(CALLS[name](put(logits))), CALLS[name](ROWS[:3])
    assert (found[1] == -1).all() if found.dtype == np.int64 else np.isnan(found[1]).all()
    np.testing.assert_allclose(found[::2], sound[::2], atol=2e-5)


def test_a_masked_or_banned_nan_does_no_harm():
    logits = np.array([np.nan, 1, np.inf, 0], np.float32)
    assert lk.argmax(put(logits), mask=put([False, True, False, True])) == 1
    assert lk.argmax(put(logits), logit_bias={0: -np.inf, 2: -np.inf}) == 1


SETTINGS = {
    "temperature": np.array([0, 0.5, 1, 2, 0.7, 3], np.float32),
    "top_k": np.array([0, -1, 5, 1, 200, 1000], np.int32),
    "top_p": np.array([1, 0.9, 0.5, 1, 0, 0.99]),
    "min_p": np.array([0, 0.1, 0, 0, 0.5, 0.01], np.float16),
    "temperature_last": np.array([0, 1, 0, 1, 0, 1], bool),
    "softcap": np.array([1, 30, 5, 2, 9, 50], np.uint8),
    "vocab_size": np.array([300, 1, 64, 65, 299, 100], np.int16),
    "seed": np.array([0, 1, 2**64 - 1, 2**63, 5, 5], np.uint64),
    "step": np.array([0, 1, 2**32 - 1, 3, 4, 5]),
    "sequence": np.array([7, 0, 2**32 - 1, 3, 3, 3], np.uint32),
}


@pytest.mark.parametrize("names", [*([name] for name in SETTINGS), list(SETTINGS)], ids=str)
def test_settings_in_device_arrays(names):
    for shape in (6,), (2, 3), ():
        given = {
            name: SETTINGS[name].reshape(shape) if shape else SETTINGS[name][4] for name in names
        }
        logits, noise = ROWS.reshape(*shape or (6,), 300), {"seed": 3, "step": 8}
        moved = {name: put(values) for name, values in given.items()}
        assert_same(lk.sample(put(logits), **noise | moved), lk.sample(logits, **noise | given))


def test_uniforms_targets_and_masks_in_device_arrays():
    draws, targets = np.linspace(0, 0.99, 6), np.array([0, 299, -100, 5, 6, 7])
    assert_same(lk.sample(put(ROWS), draw=put(draws)), lk.sample(ROWS, draw=draws))
    assert_same(lk.nll(put(ROWS), put(targets)), lk.nll(ROWS, targets))
    assert_same(lk.nll(put(ROWS), targets), lk.nll(ROWS, targets))
    reports = report_tokens(put(ROWS), put(abs(targets)), 3), report_tokens(ROWS, abs(targets), 3)
    for found, wanted in zip(*reports, strict=True):
        assert_same(found, wanted)
    mask = np.random.default_rng(1).random((6, 600)) < 0.1
    for given in mask[:, ::2], put(mask)[:, ::2], put(mask)[:, :300]:
        assert_same(lk.argmax(put(ROWS), mask=given), lk.argmax(ROWS, mask=to_host(given)))
    biases = [None, {1: 99.0}, {}, {2: 50.0, 3: 51.0}, {int(ROWS[4].argmax()): -np.inf}, None]
    assert_same(lk.argmax(put(ROWS), logit_bias=biases), lk.argmax(ROWS, logit_bias=biases))


@pytest.mark.parametrize(
    ("name", "bad"),
    [
        *(("temperature", value) for value in (-1.0, np.nan, np.inf)),
        *(("top_p", value) for value in (1.5, -0.1, np.nan)),
        *(("vocab_size", value) for value in (0, -5, 301, 2**40)),
        *(("step", value) for value in (-1, 2**32)),
        *(("top_k", -2), ("min_p", 2.0), ("softcap", 0.0), ("seed", -1), ("sequence", 2**32)),
    ],
)
def test_a_bad_setting_on_the_device_gives_minus_one(name, bad):
    good = {"vocab_size": 300}.get(name, 1)
    values = put(np.array([good, bad], type(bad)))
    found = lk.sample(put(ROWS[:2]), **{"seed": 0, "step": 0, name: values}).tolist()
    assert found[0] >= 0
    assert found[1] == -1


def test_bad_uniforms_and_targets_on_the_device():
    assert lk.sample(put(ROWS[:3]), draw=put([0.0, 1.0, np.nan])).tolist()[1:] == [-1, -1]
    losses = to_host(lk.nll(put(ROWS[:4]), put([1, 300, -1, 2**40])))
    assert np.isnan(losses).tolist() == [False, True, True, True]
    assert np.isnan(to_host(lk.logsumexp(put(ROWS[:2]), temperature=put([1.0, 0.0])))).tolist()[1]


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: lk.sample(x, top_p=2), ValueError, "top_p must be in"),
        (lambda x: lk.sample(x, seed=1), ValueError, "seed needs step"),
        (lambda x: lk.sample(x, draw=1.0), ValueError, "draw must be in"),
        (lambda x: lk.sample(x, top_k=put([1, 2])), ValueError, "top_k must be a scalar or"),
        (lambda x: lk.sample(x, top_k=put(1.0)), TypeError, "top_k must hold integers"),
        (lambda x: lk.sample(x, top_p=put(True)), TypeError, "top_p must hold floats"),
        (lambda x: lk.sample(x, mask=put(ROWS)), TypeError, "mask must be booleans"),
        (lambda x: lk.sample(x, mask=put([True] * 7)), ValueError, "as long as the row"),
        (lambda x: lk.sample(x, logit_bias={300: 1}), ValueError, "logit_bias ids"),
        (lambda x: lk.sample(x.long()), TypeError, "logits on a GPU must hold floats"),
        (lambda x: lk.nll(x, [300] * 6), ValueError, "targets must be in"),
        (lambda x: lk.nll(x, put(3)), ValueError, "targets must have one id per row"),
        (lambda x: lk.entropy(x, temperature=0), ValueError, "temperature must be"),
        (lambda x: lk.merge([x, ROWS]), ValueError, "all of one library on one GPU"),
        (lambda x: lk.merge([x, x], [2, -1], "probs"), ValueError, "weights must be >= 0"),
        (lambda x: lk.softcap(x, 3, out=ROWS.copy()), TypeError, "out must be like the logits"),
        (lambda x: lk.softcap(x, 3, out=x.half()), TypeError, "out must be an array of float32"),
    ],
)
def test_what_the_host_can_see_raises(call, error, words):
    with pytest.raises(error, match=words):
        call(put(ROWS))


def test_out_may_overlap_the_input():
    for call in (
        lambda x, **out: lk.softcap(x, 2.0, **out),
        lambda x, **out: lk.log_softmax(x, **out),
        lambda x, **out: lk.filter_logits(x, top_k=9, softcap=0.1, **out),
        lambda x, **out: lk.merge([x * 2, x], mode="probs", **out),
    ):
        for source, target in [(np.s_[:, :150],) * 2, (np.s_[:, :150], np.s_[:, 1:151])]:
            memory = put(ROWS)
            out = memory[target]
            assert call(memory[source], out=out) is out
            assert_same(out, call(ROWS[source]))
        assert_same(call(put(ROWS), out=put(ROWS.T).T), call(ROWS))


def test_rows_hold_device_arrays():
    rows = lk.Rows(put(ROWS).requires_grad_(), vocab_size=200)
    assert on_device(rows)
    assert (len(rows), rows.shape) == (6, (6, 300))
    assert isinstance(rows.buffers[0], torch.Tensor)
    assert_same(lk.argmax(rows[2:4]), lk.argmax(ROWS[2:4, :200]))
    part = rows[1]
    rows.expire()
    with pytest.raises(ValueError, match="expired"):
        lk.argmax(part)


def test_draws_without_a_seed_are_fresh():
    flat = put(np.zeros(5000, np.float32))
    assert len({int(lk.sample(flat)) for _ in range(5)}) > 1


@pytest.mark.parametrize("noise", [{}, {"seed": 1, "step": 0}, {"step": True}, {"draw": 0.5}])
def test_a_capture_that_would_repeat_its_noise_raises(noise):
    logits, step = put(ROWS), put(0)
    noise = {name: step if value is True else value for name, value in noise.items()}
    with capturing():
        lk.sample(logits, seed=1, step=step)
        lk.sample(logits, temperature=0, **noise)
        with pytest.raises(ValueError, match="would repeat its noise"):
            lk.sample(logits, **noise)
        with pytest.raises(ValueError, match="Sampler cannot be captured"):
            lk.Sampler(1).sample(logits[0])


@pytest.mark.skipif(HAS_GPU, reason="only the emulator fails on request")
def test_a_cuda_failure_raises_even_when_errors_are_marked(monkeypatch):
    monkeypatch.setenv("LOGITKIT_EMULATE_FAILURE", "launch failure")
    for draw in lk.sample, lk.Sampler(1).sample:
        with pytest.raises(RuntimeError, match="CUDA failed: launch failure"):
            draw(put(ROWS[0]), errors="mark")


def test_a_build_without_the_kernels_names_the_command():
    with pytest.raises(ImportError, match="LOGITKIT_CUDA=ON"):
        load_backend(Path("missing.so"))
