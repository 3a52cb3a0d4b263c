"""Bad arguments name themselves."""

import inspect
import os
import subprocess
import sys

import numpy as np
import pytest

import logitkit as lk
from logitkit import kernels

X = np.zeros((2, 100), np.float32)
INF, NAN = float("inf"), float("nan")


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"temperature": -1}, ValueError, "temperature must be finite and >= 0, got -1"),
        ({"temperature": INF}, ValueError, "temperature must be finite and >= 0, got inf"),
        ({"temperature": [1, NAN]}, ValueError, "row 1: temperature must be .*, got nan"),
        ({"temperature": [1, 1, 1]}, ValueError, r"temperature .* shape \(2,\), got shape \(3,\)"),
        ({"temperature": "0.5"}, TypeError, "temperature must be a float, got '0.5'"),
        ({"top_k": -2}, ValueError, "top_k must be an integer >= -1, got -2"),
        ({"top_k": 2**64}, ValueError, "top_k must be in .*, got 18446744073709551616"),
        ({"top_k": 0.9}, TypeError, "top_k must be an integer, got 0.9"),
        ({"top_k": True}, TypeError, "top_k must be an integer, got True"),
        ({"top_p": 40}, ValueError, r"top_p must be in \[0, 1\], got 40"),
        ({"min_p": -0.1}, ValueError, r"min_p must be in \[0, 1\], got -0.1"),
        ({"temperature_last": "no"}, TypeError, "temperature_last must be True or False"),
        ({"softcap": 0}, ValueError, "softcap must be finite and > 0, got 0"),
        ({"vocab_size": 0}, ValueError, "vocab_size must be .*, got 0"),
        ({"vocab_size": 101}, ValueError, r"vocab_size must be in \[1, 100\], got 101"),
        ({"logit_bias": {1: INF}}, ValueError, r"logit_bias\[1\] must be finite or -inf, got inf"),
        ({"logit_bias": {1: NAN}}, ValueError, r"logit_bias\[1\] must be finite or -inf"),
        ({"logit_bias": {100: 1}}, ValueError, r"logit_bias ids must be in \[0, 100\), got 100"),
        ({"logit_bias": {-1: 1}}, ValueError, "logit_bias ids must be .*, got -1"),
        ({"logit_bias": {2**32: 1}}, ValueError, "logit_bias ids must be .*, got 4294967296"),
        ({"logit_bias": {"1": 1}}, TypeError, "logit_bias id must be an integer, got '1'"),
        ({"logit_bias": X[0]}, TypeError, "logit_bias must map token ids to offsets"),
        ({"mask": np.ones(100, np.int32)}, ValueError, "bitmask and must have 1 to 4 words"),
        ({"mask": np.ones(100)}, TypeError, "mask must be booleans or .*, got float64"),
        ({"mask": [1] * 100}, TypeError, "mask must be booleans or .*, got int64"),
        ({"mask": np.ones(99, bool)}, ValueError, r"as long as the row \(100\) .*, got 99"),
        ({"mask": np.ones((3, 100), bool)}, ValueError, r"mask must have .* shape \(3, 100\)"),
        ({"seed": 1}, ValueError, "seed needs step"),
        ({"seed": -1, "step": 0}, ValueError, r"seed must be in \[0, .*, got -1"),
        ({"seed": 2**64, "step": 0}, ValueError, r"seed must be in \[0, 18446744073709551615\]"),
        ({"seed": 1, "step": 2**32}, ValueError, r"step must be in \[0, 4294967295\]"),
        ({"seed": 1, "step": 0, "sequence": -1}, ValueError, r"sequence must be in \[0, "),
        ({"seed": 1, "step": 0, "draw": 0.5}, ValueError, "draw takes the place of seed"),
        ({"draw": [0.5, 1.0]}, ValueError, r"row 1: draw must be in \[0, 1\), got 1"),
        ({"errors": "ignore"}, ValueError, "errors must be"),
    ],
)
def test_bad_settings(settings, error, message):
    with pytest.raises(error, match=message) as raised:
        lk.sample(X, **{"errors": "mark", **settings})
    assert not isinstance(raised.value, lk.LogitsError)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: lk.argmax(1.0), ValueError, r"logits must have a last axis .* shape \(\)"),
        (lambda: lk.argmax(X[:, :0]), ValueError, r"logits must have .* shape \(2, 0\)"),
        (lambda: lk.argmax(np.broadcast_to(0.0, 2**31)), ValueError, "1 to 16777216 tokens"),
        (lambda: lk.argmax([[1], [1, 2]]), ValueError, "logits is not an array"),
        (lambda: lk.argmax(X + 1j), TypeError, "logits must hold real numbers"),
        (lambda: lk.argmax(None), TypeError, "logits must hold real numbers"),
        (lambda: lk.argmax(np.ma.array(X)), TypeError, "masked array"),
        (lambda: lk.top_k(X, 101), ValueError, r"k must be in \[0, 100\], got 101"),
        (lambda: lk.top_logprobs(X, -1), ValueError, r"n must be in \[0, 100\], got -1"),
        (lambda: lk.nll(X, [0, 100]), ValueError, r"row 1: targets .* \[0, 100\) .* got 100"),
        (lambda: lk.nll(X, [0, -1]), ValueError, "row 1: targets must be in .* got -1"),
        (lambda: lk.nll(X, [0, 60], vocab_size=50), ValueError, r"\[0, 50\)"),
        (lambda: lk.nll(X, np.array([0, 2**64 - 100], "u8")), ValueError, "targets must be in"),
        (lambda: lk.nll(X, [0.0, 1.0]), TypeError, "targets must be an integer"),
        (lambda: lk.nll(X, [0]), ValueError, r"one id per row, shape \(2,\), got shape \(1,\)"),
        (lambda: lk.entropy(X, temperature=0), ValueError, "temperature must be .* > 0"),
        (lambda: lk.softcap(X, None), TypeError, "cap must be a float"),
        (lambda: lk.softcap(X, 1, out=X.astype("f2")), TypeError, "out .* float32, got float16"),
        (lambda: lk.softcap(X, 1, out=X.tolist()), TypeError, "out .* float32, got list"),
        (lambda: lk.softcap(X, 1, out=X[0]), ValueError, r"out must have shape \(2, 100\)"),
        (lambda: lk.softcap(X, 1, out=np.broadcast_to(X, X.shape)), ValueError, "writable"),
        (lambda: lk.merge([]), ValueError, "rows must hold 1 to 1024 arrays, got 0"),
        (lambda: lk.merge([X, X[0]]), ValueError, r"one shape, got \(2, 100\) and \(100,\)"),
        (lambda: lk.merge([X, X], [1]), ValueError, r"one value per row \(2\), got 1"),
        (lambda: lk.merge([X, X], [0, 0]), ValueError, "weights must be finite and not all 0"),
        (lambda: lk.merge([X, X], [1, NAN]), ValueError, "weights must be finite"),
        (lambda: lk.merge([X, X], [2, -1], "probs"), ValueError, "weights must be >= 0"),
        (lambda: lk.merge([X, X], mode="mean"), ValueError, "mode must be"),
        (lambda: lk.set_num_threads(0), ValueError, r"count must be in \[1, 256\], got 0"),
    ],
)
def test_bad_calls(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("function", [lk.sample, lk.filter_logits])
def test_keywords_follow_the_settings_table(function):
    parameters = inspect.signature(function).parameters
    for name, _, default, _ in kernels.setting_table()[:7]:
        assert parameters[name].default in (None, default)


def run_python(code, **environment):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def test_the_environment_forces_an_isa():
    code = "import logitkit; print(logitkit.isa())"
    assert run_python(code, LOGITKIT_ISA="").stdout.strip() == kernels.supported_isas()[0]
    assert run_python(code, LOGITKIT_ISA="generic").stdout.strip() == "generic"
    assert "LOGITKIT_ISA must be one of" in run_python(code, LOGITKIT_ISA="mmx").stderr


def test_the_kernels_import_no_model_library():
    code = (
        "import sys, numpy; before = set(sys.modules); import logitkit; logitkit.sample([0.0]);"
        "added = {name.split('.')[0] for name in set(sys.modules) - before};"
        "print(*added - sys.stdlib_module_names - {'numpy'})"
    )
    added = {name for name in run_python(code).stdout.split() if "cython" not in name}
    assert added == {"logitkit", "lazy_loader"}
