"""Heads of GGUF files, against llama.cpp's own logits."""

import ctypes
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import gguf
import llama_cpp
import numpy as np
import pytest
from support.tiny_gguf import write_granite_hybrid, write_llama, write_lora, write_variant

import logitkit as lk

pytestmark = pytest.mark.model

TEXT = "The harbour was quiet that morning, and the ferry left late because of fog."
Type = gguf.GGMLQuantizationType


def run(path, tokens):
    """The normalised hidden states and the logits."""
    with closing(llama_cpp.Llama(str(path), n_ctx=256, logits_all=True, verbose=False)) as llm:
        llama_cpp.llama_set_embeddings(llm.ctx, True)
        llm.eval(tokens)
        states = llama_cpp.llama_get_embeddings(llm.ctx)
        hidden = np.ctypeslib.as_array(states, (len(tokens), llm.n_embd())).copy()
        return hidden, llm.scores[: len(tokens)].copy()


def write_head(path, tensors, architecture="llama", **keys):
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in keys.items():
        writer.add_key_value(f"{architecture}.{key}", value, gguf.GGUFValueType.get_type(value))
    for name, (values, kind) in tensors.items():
        writer.add_tensor(name, values, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def quantized(weight, kind):
    """By ggml, since the gguf package cannot write K-quants."""
    block, size = gguf.GGML_QUANT_SIZES[kind]
    data = np.empty((len(weight), weight.shape[1] // block * size), np.uint8)
    llama_cpp.llama_cpp._lib.ggml_quantize_chunk(
        int(kind),
        *(ctypes.c_void_p(each.ctypes.data) for each in (weight, data)),
        *map(ctypes.c_int64, (0, *weight.shape)),
        None,
    )
    return data


def test_smollm2_gives_llama_cpps_logits(smol_gguf, engine):
    tokens = engine.tokenize(TEXT)
    hidden, logits = run(smol_gguf, tokens)
    tracemalloc.start()
    head = lk.Head(smol_gguf)
    loss = head.nll(hidden[:-1], tokens[1:], normalized=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 49_152 * 576 // 2
    np.testing.assert_array_equal(head.logits(hidden, normalized=True), logits)
    np.testing.assert_allclose(loss, lk.nll(logits[:-1], tokens[1:]), atol=2e-5)
    tiled = np.tile(hidden, (64, 1, 1))
    assert (head.argmax(tiled, normalized=True) == logits.argmax(-1)).all()


@pytest.mark.parametrize(
    ("architecture", "keys"),
    [
        ("llama", {}),
        ("granite", {"logit_scale": 6.0}),
        ("command-r", {"logit_scale": 0.3}),
        ("gemma2", {"final_logit_softcapping": 2.0}),
        ("gemma2", {}),
        ("phi2", {}),
    ],
)
def test_scales_softcaps_biases_and_norms(tmp_path, architecture, keys):
    """The layer of these adds nothing, so the norm's input is the token's embedding."""
    path, tokens = write_variant(tmp_path / "m.gguf", architecture, **keys), [5, 60, 200, 7]
    hidden, logits = run(path, tokens)
    head = lk.Head(path)
    np.testing.assert_allclose(head.logits(hidden, normalized=True), logits, atol=1e-5)
    tensors = {each.name: each.data for each in gguf.GGUFReader(path).tensors}
    np.testing.assert_allclose(head.logits(tensors["token_embd.weight"][tokens]), logits, atol=2e-3)


def test_a_granite_hybrid_divides_by_its_scale(tmp_path):
    hidden, logits = run(path := write_granite_hybrid(tmp_path / "m.gguf"), [5, 60, 200, 7])
    np.testing.assert_allclose(lk.Head(path).logits(hidden, normalized=True), logits, atol=1e-5)


@pytest.mark.parametrize(
    "kind", ["F32", "F16", "BF16", "Q8_0", "Q4_0", "Q5_1", "Q2_K", "Q4_K", "Q6_K", "IQ4_XS"]
)
def test_types(tmp_path, kind, small_tiles):
    random = np.random.default_rng(0)
    data = quantized(random.normal(size=(333, 256)).astype(np.float32), Type[kind])
    tensors = {"token_embd.weight": (data[::-1], Type[kind]), "output.weight": (data, Type[kind])}
    head = lk.Head(write_head(tmp_path / "m.gguf", tensors))
    hidden = random.normal(size=(21, 256))
    logits = head.logits(hidden, normalized=True)
    np.testing.assert_allclose(logits, hidden @ gguf.dequantize(data, Type[kind]).T, atol=0.7)
    np.testing.assert_array_equal(head.argmax(hidden, normalized=True), logits.argmax(-1))
    for value in (np.nan, np.inf):
        hidden[19, 3] = value
        with pytest.raises(lk.LogitsError, match="row 19"):
            head.argmax(hidden, normalized=True)
    assert head.argmax(hidden[:0], normalized=True).shape == (0,)


def test_a_split_model(tiny_gguf, tmp_path):
    write_llama(tmp_path / "m.gguf", split_max_tensors=1)
    first, second, *_ = sorted(tmp_path.iterdir())
    hidden = np.random.default_rng(0).normal(size=(3, 32))
    np.testing.assert_array_equal(lk.Head(first).logits(hidden), lk.Head(tiny_gguf).logits(hidden))
    second.unlink()
    with pytest.raises(FileNotFoundError, match=second.name):
        lk.Head(first)
    with pytest.raises(ValueError, match="parts"):
        lk.Head(first.rename(tmp_path / "renamed.gguf"))


def test_threads_share_a_head(tiny_gguf):
    head, hidden = lk.Head(tiny_gguf), np.random.default_rng(0).normal(size=(40, 5, 32))
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(head.argmax, hidden)), head.argmax(hidden))


def test_what_cannot_be_reproduced_is_refused(tmp_path):
    path, ones = tmp_path / "m.gguf", np.ones((8, 32), np.float32)
    weight = {"output.weight": (ones, None)}
    for tensors, options, cause in [
        (weight, {"logit_scale": 2.0}, "a way of its own"),
        (weight, {"architecture": "chameleon"}, "a way of its own"),
        (weight | {"output.scale": (ones[0], None)}, {}, "has output.scale"),
        (weight | {"output.bias": (ones[0], None)}, {}, "not 8 floats"),
        (weight, {"final_logit_softcapping": "30"}, "wrong type"),
        (weight, {"final_logit_softcapping": -1.0}, "must be positive"),
        ({"output.weight": (ones.astype(np.int32), None)}, {}, "i32, which ggml cannot multiply"),
        ({"output.weight": (ones.reshape(2, 4, 32), None)}, {}, "not a matrix"),
    ]:
        with pytest.raises(ValueError, match=cause):
            lk.Head(write_head(path, tensors, **options))
    with pytest.raises(ValueError, match="normalized=True"):
        lk.Head(write_head(path, weight)).argmax(ones)
    with pytest.raises(ValueError, match="no language model"):
        lk.Head(write_lora(path))
    with pytest.raises(FileNotFoundError, match="no GGUF file"):
        lk.Head(tmp_path)
    with pytest.raises(ValueError, match="not a GGUF"):
        lk.Head(__file__)


DAMAGE = """
import sys, pathlib, numpy as np, logitkit as lk
path = pathlib.Path(sys.argv[1])
whole, refused = path.read_bytes(), 0
def opens(data):
    path.unlink()
    path.write_bytes(data)
    try:
        head = lk.Head(path)
        head.argmax(np.ones((2, head.hidden_size)))
    except ValueError:
        return False
    return True
assert opens(whole)
assert not any(opens(whole[:length]) for length in range(0, len(whole) - 32, 7))
for place in range(320):
    for value in (0, 1, 9, 127, 255):
        refused += not opens(whole[:place] + bytes([value]) + whole[place + 1 :])
print(refused)
"""


def test_damage_gives_an_error_and_no_abort(tmp_path, python):
    ones = np.ones((8, 32), np.float32)
    tensors = {
        "output_norm.weight": (ones[0], None),
        "output.weight": (quantized(ones, Type.Q8_0), Type.Q8_0),
    }
    keys = {"attention.layer_norm_rms_epsilon": 1e-5, "list": ["a", "b"]}
    done = python("-c", DAMAGE, write_head(tmp_path / "m.gguf", tensors, **keys))
    assert done.returncode == 0, done.stderr.decode()
    assert int(done.stdout) > 500
