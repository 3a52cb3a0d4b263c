"""Heads of arrays, against the kernels on stored logits."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from support.heads import BATCH, FEATURES, TOKENS, exact_arrays

import logitkit as lk
from logitkit import kernels

pytestmark = pytest.mark.model

WEIGHT, BIAS, HIDDEN, TARGETS = exact_arrays()
LOGITS = HIDDEN @ WEIGHT.T + BIAS
FORMS = {
    "float32": lambda x: x,
    "float64": lambda x: x.astype(np.float64),
    "float16": lambda x: x.astype(np.float16),
    "bfloat16": lambda x: x.astype(ml_dtypes.bfloat16),
    "transposed": np.asfortranarray,
    "torch": lambda x: torch.nn.Parameter(torch.from_numpy(x)),
    "torch float16": lambda x: torch.from_numpy(x).half(),
    "torch bfloat16": lambda x: torch.from_numpy(x).bfloat16(),
}


@pytest.fixture(autouse=True, params=["one tile", "many tiles"])
def tiling(request):
    if request.param == "many tiles":
        request.getfixturevalue("small_tiles")


def assert_same_lists(found, expected):
    assert_array_equal(found[0], expected[0])
    assert_allclose(found[1], expected[1], atol=2e-5)


@pytest.mark.parametrize("softcap", [None, 4.0])
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@torch.no_grad()
def test_every_position_has_the_kernels_result(form, softcap):
    head, hidden = lk.Head(form(WEIGHT), bias=form(BIAS), softcap=softcap), form(HIDDEN)
    capped = softcap * np.tanh(LOGITS / softcap) if softcap else LOGITS
    assert_allclose(head.logits(hidden), capped, rtol=1e-6)
    assert_array_equal(head.argmax(hidden), LOGITS.argmax(-1))
    assert_allclose(head.nll(hidden, TARGETS), lk.nll(capped, TARGETS), atol=2e-5)
    for n in (0, 5, 100):
        assert_same_lists(head.top_logprobs(hidden, n), lk.top_logprobs(LOGITS, n, softcap=softcap))
    noise = {"top_p": 0.9, "seed": 3, "step": 1}
    assert_array_equal(head.sample(hidden, **noise), lk.sample(LOGITS, softcap=softcap, **noise))
    found = head.report_targets(hidden, TARGETS, 3)
    expected = kernels.report_tokens(LOGITS, TARGETS, 3, softcap=softcap)
    assert_same_lists(found[1::-1], expected[1::-1])
    assert_same_lists(found[2:], expected[2:])


@pytest.mark.parametrize("form", ["float32", "bfloat16", "torch"])
def test_norm_and_scale(form):
    gain, form = np.linspace(-1, 1, FEATURES, dtype=np.float32).round(0), FORMS[form]
    normal = HIDDEN / np.sqrt((HIDDEN**2).mean(-1, keepdims=True) + 0.5)
    head = lk.Head(form(WEIGHT), form(gain), 0.5, form(BIAS), scale=0.25)
    assert_allclose(head.logits(HIDDEN), (normal * gain @ WEIGHT.T + BIAS) / 4, atol=1e-5)
    assert_array_equal(head.logits(HIDDEN, normalized=True), LOGITS / 4)
    assert_allclose(head.nll(HIDDEN, TARGETS), lk.nll(head.logits(HIDDEN), TARGETS), atol=2e-5)
    gemma = lk.Head(form(WEIGHT), form(gain), 0.5, norm_offset=1)
    assert_allclose(gemma.logits(HIDDEN), normal * (1 + gain) @ WEIGHT.T, atol=1e-5)


def test_settings_by_row():
    head, random = lk.Head(WEIGHT, bias=BIAS), np.random.default_rng(1)
    adjustments = {
        "mask": random.random((*BATCH, TOKENS)) < 0.5,
        "logit_bias": [[{int(each): 9.0} for each in line] for line in TARGETS],
    }
    assert_array_equal(head.argmax(HIDDEN, **adjustments), lk.argmax(LOGITS, **adjustments))
    adjustments["temperature"] = random.random(BATCH) + 0.5
    targets = np.where(TARGETS % 5, TARGETS, -100).tolist()
    expected = lk.nll(LOGITS, targets, **adjustments)
    assert_allclose(head.nll(HIDDEN, targets, **adjustments), expected, atol=2e-5)
    expected = lk.top_logprobs(LOGITS, 3, **adjustments)
    assert_same_lists(head.top_logprobs(HIDDEN, 3, **adjustments), expected)
    for noise in (
        {"seed": [[2**64 - 1 - int(each) for each in line] for line in TARGETS], "step": 0},
        {"seed": 1, "step": TARGETS, "sequence": 4, "top_k": TARGETS % 9},
        {"draw": random.random(BATCH)},
    ):
        settings = adjustments | noise
        assert_array_equal(head.sample(HIDDEN, **settings), lk.sample(LOGITS, **settings))
    words = np.full(-(-TOKENS // 32), 0x0F0F0F0F, np.int32)
    assert_array_equal(head.argmax(HIDDEN, mask=words), lk.argmax(LOGITS, mask=words))


def test_padding_is_left_out():
    padded = np.concatenate([WEIGHT, np.full((9, FEATURES), np.nan, np.float32)])
    head = lk.Head(padded, vocab_size=TOKENS)
    assert_array_equal(head.argmax(HIDDEN), (HIDDEN @ WEIGHT.T).argmax(-1))
    assert head.logits(HIDDEN).shape == (*BATCH, TOKENS)


@pytest.mark.parametrize("form", ["float32", "bfloat16", "torch bfloat16"])
def test_results_follow_the_hidden_states(form):
    head = lk.Head(FORMS[form](WEIGHT), softcap=4)
    assert type(head.argmax(HIDDEN[0, 0])) is int
    assert type(head.nll(HIDDEN[0, 0].tolist(), 3)) is float
    for hidden in (HIDDEN, torch.from_numpy(HIDDEN), HIDDEN[:, :0], HIDDEN[:, ::2]):
        for result in (head.argmax(hidden), head.logits(hidden), *head.top_logprobs(hidden, 2)):
            assert type(result) is type(hidden)
            assert result.shape[:2] == hidden.shape[:2]


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30])
def test_a_bad_position_is_named_or_marked(value):
    head, hidden = lk.Head(WEIGHT, np.ones(FEATURES)), HIDDEN.copy()
    hidden[2, 4, 0] = value
    for call in (head.argmax, head.sample, lambda x: head.nll(x, TARGETS)):
        with pytest.raises(lk.LogitsError, match=r"row 22: .*NaN"):
            call(hidden)
    expected = head.argmax(HIDDEN)
    expected[2, 4] = -1
    assert_array_equal(head.argmax(hidden, errors="mark"), expected)
    assert np.isfinite(head.nll(hidden, np.where(expected < 0, -100, TARGETS))).all()


@pytest.mark.parametrize("form", ["float32", "float16"])
def test_a_bad_weight_names_its_token(form):
    weight = WEIGHT.copy()
    weight[650, 3] = np.nan
    with pytest.raises(lk.LogitsError, match="token 650"):
        lk.Head(FORMS[form](weight)).argmax(HIDDEN)


def test_bad_calls():
    head, late = lk.Head(WEIGHT), np.arange(27).reshape(BATCH) == 25
    for call, error, cause in [
        (lambda: head.argmax(HIDDEN[..., :20]), ValueError, r"size is 24.*\(3, 9, 20\)"),
        (lambda: head.argmax(TARGETS), TypeError, "hidden must hold"),
        (lambda: head.argmax(None), TypeError, "hidden must be"),
        (lambda: head.argmax(torch.ones(24, device="meta")), ValueError, "hidden is on meta"),
        (lambda: head.argmax(HIDDEN, normalized="no"), TypeError, "normalized"),
        (lambda: head.argmax(HIDDEN, errors="skip"), ValueError, "errors"),
        (lambda: head.argmax(HIDDEN, mask=np.ones((7, TOKENS), bool)), ValueError, "mask"),
        (lambda: head.nll(HIDDEN, TARGETS.ravel()), ValueError, "targets"),
        (lambda: head.nll(HIDDEN, None), ValueError, "targets"),
        (lambda: head.nll(HIDDEN, TARGETS / 1), TypeError, "targets"),
        (lambda: head.nll(HIDDEN, np.where(late, TOKENS, 0)), ValueError, "row 25: "),
        (lambda: head.nll(HIDDEN, TARGETS, temperature=0), ValueError, "temperature"),
        (lambda: head.top_logprobs(HIDDEN, TOKENS + 1), ValueError, "n must"),
        (lambda: head.sample(HIDDEN, top_p=np.where(late, 2.0, 1)), ValueError, "row 25: top_p"),
        (lambda: head.sample(HIDDEN, seed=1), ValueError, "seed needs step"),
        (lambda: head.sample(HIDDEN, softcap=1), TypeError, "belongs to the head"),
        (lambda: lk.Head(head), TypeError, "or the path of a GGUF, got Head"),
        (lambda: lk.Head(BIAS), ValueError, "weight must have shape"),
        (lambda: lk.Head(WEIGHT.astype(np.int8)), TypeError, "weight must hold"),
        (lambda: lk.Head(torch.ones(2, 2, device="meta")), ValueError, "on meta"),
        (lambda: lk.Head(WEIGHT, BIAS), ValueError, r"norm_weight must have shape \(24,\)"),
        (lambda: lk.Head(WEIGHT, bias=BIAS[1:]), ValueError, r"bias must have shape \(701,\)"),
        (lambda: lk.Head(WEIGHT, eps=1e-5), ValueError, "eps needs a norm_weight"),
        (lambda: lk.Head(WEIGHT, softcap=0), ValueError, "softcap must be positive"),
        (lambda: lk.Head(WEIGHT, scale=np.nan), ValueError, "scale must be finite"),
        (lambda: lk.Head(WEIGHT, vocab_size=TOKENS + 1), ValueError, "vocab_size"),
    ]:
        with pytest.raises(error, match=cause):
            call()


@pytest.mark.parametrize("tiling", ["real"])
def test_memory_at_full_size(tiling):
    """The logits would take 2.5 GB. A small hidden size keeps the product quick."""
    random = np.random.default_rng(0)
    weight, hidden = (random.random((count, 4), np.float32) - 0.5 for count in (151_936, 4096))
    head, picks = lk.Head(weight), [0, 1023, 1024, 4095]
    tracemalloc.start()
    tokens = head.argmax(hidden)
    losses, draws = head.nll(hidden, tokens), head.sample(hidden, top_k=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 128e6
    assert (draws == tokens).mean() > 0.999
    assert_allclose(losses[picks], lk.nll(hidden[picks] @ weight.T, tokens[picks]), atol=2e-5)


@pytest.mark.parametrize("tiling", ["real"])
def test_arrays_need_no_engine(tiling, python):
    program = "import sys, logitkit as lk; lk.Head([[1.0]]).argmax([1.0]); print(*sys.modules)"
    loaded = python("-c", program).stdout.decode().split()
    assert {"numpy", "torch", "llama_cpp", "gguf"} & set(loaded) == {"numpy"}
