"""Every kind of array, in and out."""

import array
import ctypes
import mmap
import tracemalloc

import numpy as np
import pytest
from support.strategies import DTYPES, pack

import logitkit as lk
from logitkit import reference

LOGITS = np.random.default_rng(0).integers(-64, 64, (3, 4, 200)).astype(np.float32) / 8
SETTINGS = {"top_p": 0.9, "seed": 1, "step": 2}
ROW_KERNELS = {
    "softcap": lambda x, **options: lk.softcap(x, 3.0, **options),
    "log_softmax": lk.log_softmax,
    "filter by top-p": lambda x, **options: lk.filter_logits(x, top_p=0.9, **options),
    "filter by min-p": lambda x, **options: lk.filter_logits(
        x, min_p=0.1, logit_bias={3: 9}, **options
    ),
    "merge": lambda x, **options: lk.merge([LOGITS[::-1], x], **options),
    "merge probs": lambda x, **options: lk.merge([x, LOGITS[::-1]], mode="probs", **options),
}


class OnlyDLPack:
    def __init__(self, tensor):
        self.tensor = tensor

    def __dlpack__(self, **options):
        return self.tensor.__dlpack__(**options)


class OldDLPack(OnlyDLPack):
    def __dlpack__(self):
        return self.tensor.__dlpack__()


def unaligned(x):
    return np.frombuffer(b"." + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


@pytest.mark.parametrize(
    "convert",
    [
        *(lambda x, dtype=dtype: x.astype(dtype) for dtype in [*DTYPES, ">f4", ">f2"]),
        *(lambda x, dtype=dtype: np.asfortranarray(x, dtype) for dtype in DTYPES),
        lambda x: np.ascontiguousarray(x[..., ::-1])[..., ::-1],
        lambda x: np.concatenate([x, x], axis=1)[:, :4],
        lambda x: x.tolist(),
        unaligned,
        memoryview,
        lk.Rows,
    ],
)
def test_any_form_gives_the_same_tokens(isa, convert):
    tokens = lk.sample(convert(LOGITS), **SETTINGS)
    assert tokens.tolist() == reference.sample(LOGITS, **SETTINGS).tolist()


def test_any_tensor_gives_the_same_tokens(isa, torch):
    tensor = torch.tensor(LOGITS)
    for logits in (
        tensor,
        torch.tensor(LOGITS, requires_grad=True),
        tensor.half(),
        tensor.bfloat16().transpose(0, 1).contiguous().transpose(0, 1),
        OnlyDLPack(tensor.bfloat16()),
        OldDLPack(tensor),
    ):
        tokens = lk.sample(logits, **SETTINGS)
        assert tokens.tolist() == reference.sample(LOGITS, **SETTINGS).tolist()
    with pytest.raises(Exception, match=r"(?i)meta"):
        lk.argmax(torch.empty(3, device="meta"))


def test_result_types(torch):
    row = LOGITS[0, 0]
    assert type(lk.sample(row)) is type(lk.argmax(array.array("f", row))) is int
    assert type(lk.nll(row, 3)) is type(lk.entropy(torch.tensor(row))) is float
    assert lk.argmax([1, 5, 2]) == lk.argmax(torch.tensor([1, 5, 2])) == 1
    assert lk.sample(LOGITS).dtype == np.int64
    assert lk.logsumexp(LOGITS).dtype == np.float64
    for dtype in DTYPES:
        wanted = np.float64 if dtype is np.float64 else np.float32
        assert lk.softcap(row.astype(dtype), 2).dtype == wanted
        assert lk.top_k(row.astype(dtype), 2)[1].dtype == wanted
    tensor = torch.tensor(LOGITS)
    assert lk.sample(tensor).dtype == torch.int64
    assert lk.merge([tensor, tensor]).dtype == lk.top_k(tensor, 2)[1].dtype == torch.float32


def test_an_empty_batch():
    empty = np.zeros((0, 9), np.float32)
    assert lk.sample(empty, temperature=[], seed=[], step=0).shape == (0,)
    assert lk.nll(empty, []).shape == (0,)
    assert lk.top_k(empty, 3)[0].shape == (0, 3)
    assert lk.log_softmax(empty).shape == (0, 9)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_logits_are_read_in_place(torch, dtype):
    tensor = torch.zeros(4, 3, 100_000, dtype=getattr(torch, dtype))
    assert lk.Rows(tensor[:, -1]).buffers[0].ctypes.data == tensor[:, -1].data_ptr()
    shifted = lk.Rows(tensor[:, :-1]).buffers[0]
    assert shifted.ctypes.data == tensor.data_ptr()
    lk.argmax(tensor)
    tracemalloc.start()
    lk.argmax(tensor[:, :-1])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20_000


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [1, 63, 65, 1000, 1025])
def test_nothing_is_written_or_read_past_the_row(isa, dtype, width):
    """The row is read-only, and a page that may not be touched follows it."""
    size = 4 * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    row = pages[:size].view(dtype)[-width:]
    row[:] = np.random.default_rng(0).normal(size=width)
    wanted = reference.sample(row, **SETTINGS)
    protect = ctypes.CDLL(None).mprotect
    assert protect(ctypes.c_void_p(pages.ctypes.data), size, mmap.PROT_READ) == 0
    assert protect(ctypes.c_void_p(pages.ctypes.data + size), mmap.PAGESIZE, 0) == 0
    assert lk.sample(row, **SETTINGS) == wanted
    assert lk.merge([row, row]).argmax() == lk.log_softmax(row).argmax() == lk.top_k(row, 1)[0][0]
    mask = pages[:size].view(bool)[-width:]
    assert lk.argmax(row, mask=mask, errors="mark") == reference.argmax(
        row, mask=mask.view("u1") > 0, errors="mark"
    )


@pytest.mark.parametrize("kernel", ROW_KERNELS)
def test_out(isa, torch, kernel):
    function = ROW_KERNELS[kernel]
    wanted = function(LOGITS)
    for out in np.empty_like(LOGITS), np.empty_like(LOGITS, order="F"), torch.empty(LOGITS.shape):
        assert function(LOGITS, out=out) is out
        np.testing.assert_array_equal(out, wanted)
    logits = LOGITS.copy()
    np.testing.assert_array_equal(function(logits, out=logits), wanted)
    wider = np.concatenate([LOGITS, LOGITS], axis=-1)
    np.testing.assert_array_equal(function(wider[..., :200], out=wider[..., 70:270]), wanted)


@pytest.mark.parametrize("kernel", ROW_KERNELS)
def test_an_error_in_place_loses_nothing(kernel):
    logits = LOGITS.copy()
    logits[2, 1, 150] = np.nan
    before = logits.copy()
    with pytest.raises(lk.LogitsError, match=r"row 9: .* token 150 is NaN"):
        ROW_KERNELS[kernel](logits, out=logits)
    np.testing.assert_array_equal(logits, before)


def test_everything_per_row(torch):
    rng = np.random.default_rng(1)
    flags = rng.random(LOGITS.shape) < 0.5
    settings = {
        "temperature": rng.choice([0, 0.5, 2], (3, 4)).astype(np.float32),
        "top_k": rng.integers(0, 30, (3, 4)),
        "top_p": rng.random((3, 4)),
        "softcap": [[None, 2.0, 30.0, None]] * 3,
        "vocab_size": rng.integers(100, 200, (3, 4)),
        "logit_bias": [[{row: 20.0}, None, {}, {1: -np.inf, 2: 9}] for row in range(3)],
        "seed": rng.integers(0, 2**64, (3, 4), np.uint64),
        "step": rng.integers(0, 9, (3, 4)),
    }
    wanted = reference.sample(LOGITS, mask=flags, **settings).tolist()
    packed = np.apply_along_axis(pack, -1, flags)
    for mask in (
        flags,
        np.asfortranarray(flags),
        packed,
        packed.view(np.uint32),
        torch.tensor(packed),
    ):
        assert lk.sample(LOGITS, mask=mask, **settings).tolist() == wanted


def test_short_masks():
    rising = np.arange(100, dtype=np.float32)
    assert lk.argmax(rising, mask=np.array([[-1, -1]], np.int32)) == 63
    assert lk.argmax(rising, mask=np.ones(70, bool), vocab_size=70) == 69


def test_nll_agrees_with_torch(torch):
    logits, targets = torch.tensor(LOGITS), torch.tensor([[5, -100, 7], [0, 199, 3], [1, 1, -100]])
    wanted = torch.nn.functional.cross_entropy(logits[:, :-1].mT, targets, reduction="none")
    logits[0, 1] = np.nan  # ignored, so never read
    np.testing.assert_allclose(lk.nll(logits[:, :-1], targets), wanted, atol=1e-5)
    assert lk.nll(logits[0, 1], 0, ignore_index=0) == 0


def test_rows():
    rows = lk.Rows(LOGITS[0], vocab_size=150)
    merged = lk.Rows.merged([rows, LOGITS[1]], [3, 1])
    part = rows[1:3]
    assert (len(rows), len(part), rows[0].shape, merged.vocab_size) == (4, 2, (200,), 150)
    assert lk.argmax(part).tolist() == LOGITS[0, 1:3, :150].argmax(-1).tolist()
    assert lk.argmax(merged[2]) == (3 * LOGITS[0, 2] + LOGITS[1, 2])[:150].argmax()
    rows.expire()
    for stale in rows, part, merged:
        with pytest.raises(ValueError, match="expired"):
            lk.sample(stale)
