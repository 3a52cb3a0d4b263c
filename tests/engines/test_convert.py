"""Conversions are held against transformers; other forms are refused."""

import json
import os
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import logitkit as lk
from logitkit import Feed
from logitkit.engines.llama_cpp.convert.tensors import Tensor

TEXT = "In 1969, two astronauts landed on the Moon, and came home with a box of rocks.\n" * 3


def their_logits(folder, tokens):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].numpy()


def our_logits(engine, tokens):
    return engine.feed([Feed(0, tokens, len(tokens))]).buffers[0]


def edit(path, change):
    content = json.loads(path.read_bytes())
    change(content)
    path.write_text(json.dumps(content))


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


def test_real_model_matches_transformers(smol_repo, smol_folder, engine, cache):
    tokens = engine.tokenize(TEXT)
    expected = their_logits(smol_folder, tokens)
    tracemalloc.start()
    exact = lk.load(smol_repo, weight_type="f32", kv_type="f32", n_ctx=256, cache_dir=cache)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(our_logits(exact, tokens), expected, atol=1e-3)
    largest_tensor = 49152 * 576 * 4
    assert peak < 2 * largest_tensor

    theirs, quantised = (
        torch.tensor(rows).log_softmax(-1) for rows in (expected, our_logits(engine, tokens))
    )
    assert (theirs.exp() * (theirs - quantised)).sum(-1).mean() < 0.01
    next(cache.glob("*.gguf")).unlink()


@pytest.mark.parametrize(
    ("form", "weight_type", "tolerance"),
    [
        ({}, "f32", 1e-5),
        ({}, "f16", 0.005),
        ({}, "q8_0", 0.05),
        ({"dtype": "float16", "tie_word_embeddings": False}, "f32", 1e-5),
        ({"dtype": "float32", "max_shard_size": "100KB"}, "f32", 1e-5),
        ({"num_key_value_heads": 4, "rope_theta": 50.0, "rms_norm_eps": 0.01}, "f32", 1e-5),
    ],
)
def test_accepted_forms(save_tiny_checkpoint, tmp_path, cache, form, weight_type, tolerance):
    folder = save_tiny_checkpoint(tmp_path / "model", **form)
    engine = lk.load(folder, weight_type=weight_type, kv_type="f32", cache_dir=cache)
    tokens = engine.tokenize(TEXT)
    expected = their_logits(folder, tokens)
    error = np.linalg.norm(our_logits(engine, tokens) - expected)
    assert error < tolerance * np.linalg.norm(expected)


def test_tokenizer_saved_again_by_transformers(checkpoint, cache):
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    tokenizer.save_pretrained(checkpoint)
    edit(checkpoint / "generation_config.json", lambda c: c.update(eos_token_id=[2, 9, 300]))
    for file in [*checkpoint.glob("*.json"), checkpoint / "chat_template.jinja"]:
        file.write_text(file.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    engine = lk.load(checkpoint, cache_dir=cache)
    messages = [{"role": "user", "content": "Count:\n\n1  2   3"}]
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    assert engine.tokenize_chat(messages) == expected["input_ids"]
    assert {2, 9, 300} <= engine.end_tokens


def setting(**values):
    return lambda content: content.update(values)


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("config", setting(model_type="qwen2"), "qwen2"),
        ("config", setting(architectures=["LlamaModel"]), "LlamaModel"),
        ("config", setting(rope_scaling={"rope_type": "llama3"}), "rope_scaling"),
        ("config", setting(rope_parameters={"rope_type": "yarn"}), "yarn"),
        ("config", setting(rope_parameters={"partial_rotary_factor": 0.5}), "partial_rotary"),
        ("config", setting(attention_bias=True), "attention_bias"),
        ("config", setting(mlp_bias=True), "mlp_bias"),
        ("config", setting(hidden_act="gelu"), "gelu"),
        ("config", setting(head_dim=32), "head_dim"),
        ("config", setting(num_key_value_heads=3), "head counts"),
        ("config", setting(quantization_config={"bits": 4}), "quantization_config"),
        ("config", setting(vocab_size=576), "576"),
        ("config", setting(num_hidden_layers=1), "unexpected tensor"),
        ("generation_config", setting(eos_token_id=[2, 3, 4, 5]), "end tokens"),
        ("tokenizer", setting(normalizer={"type": "NFC"}), "normalizer"),
        ("tokenizer", setting(pre_tokenizer={"type": "Metaspace"}), "Metaspace"),
        ("tokenizer", setting(pre_tokenizer=None), "pre_tokenizer"),
        ("tokenizer", setting(decoder=None), "decoder"),
        ("tokenizer", setting(post_processor={"type": "Sequence"}), "post_processor"),
        ("tokenizer", lambda c: c["pre_tokenizer"]["pretokenizers"].reverse(), "pre_tokenizer"),
        ("tokenizer", lambda c: c["model"].update(ignore_merges=True), "ignore_merges"),
        ("tokenizer", lambda c: c["model"]["vocab"].pop("a"), "gaps"),
        ("tokenizer", lambda c: c["added_tokens"][3].update(special=False), "special"),
        ("tokenizer_config", setting(add_bos_token=True), "add_bos_token"),
    ],
)
def test_other_forms_are_refused(checkpoint, cache, file, change, cause):
    edit(checkpoint / f"{file}.json", change)
    with pytest.raises(ValueError, match=f"{cause}.*convert_hf_to_gguf"):
        lk.load(checkpoint, cache_dir=cache)
    assert not list(cache.glob("*.gguf"))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda t: None, "lacks a tensor"),
        (lambda t: t[:-1], "lacks a tensor"),
        (lambda t: t.to(torch.int8), "I8"),
        (lambda t: t * torch.nan, "NaN"),
        (lambda t: t * 1e6, "too large"),
    ],
)
def test_bad_tensors(checkpoint, cache, change, cause):
    name, path = "model.layers.1.mlp.up_proj.weight", checkpoint / "model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    if (changed := change(tensors.pop(name))) is not None:
        tensors[name] = changed
    save_file(tensors, path)
    with pytest.raises(ValueError, match=cause):
        lk.load(checkpoint, cache_dir=cache)
    assert {file.suffix for file in cache.iterdir()} <= {".lock"}


@pytest.mark.parametrize(
    ("file", "size"), [("model.safetensors", 0), ("model.safetensors", -9), ("config.json", 50)]
)
def test_truncated_sources(checkpoint, cache, file, size):
    (checkpoint / file).write_bytes((checkpoint / file).read_bytes()[:size])
    with pytest.raises(ValueError, match=f"{file} is (truncated|not valid)"):
        lk.load(checkpoint, cache_dir=cache)


def test_width_that_q8_0_cannot_hold(save_tiny_checkpoint, tmp_path, cache):
    with pytest.raises(ValueError, match="f16"):
        lk.load(save_tiny_checkpoint(tmp_path / "odd", intermediate_size=40), cache_dir=cache)


def test_converts_once_and_again_when_the_source_changes(checkpoint, cache, capfd):
    def load():
        capfd.readouterr()
        rows = our_logits(lk.load(checkpoint, cache_dir=cache), [20])
        output = capfd.readouterr()
        assert not output.out
        return rows, "Converting" in output.err

    first, converted = load()
    assert converted
    assert not load()[1]

    weights = checkpoint / "model.safetensors"
    before = weights.stat()
    weights.write_bytes(weights.read_bytes()[:-64] + bytes(64))
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    second, converted = load()
    assert converted
    assert not np.array_equal(first, second)
    assert len(list(cache.glob("*.gguf"))) == 1


def test_ctrl_c_leaves_no_file(checkpoint, cache, monkeypatch):
    def interrupt(*_):
        assert not list(cache.glob("*.gguf"))
        raise KeyboardInterrupt

    monkeypatch.setattr(Tensor, "convert", interrupt)
    with pytest.raises(KeyboardInterrupt):
        lk.load(checkpoint, cache_dir=cache)
    assert {file.suffix for file in cache.iterdir()} <= {".lock"}


def test_two_processes_convert_once(python, smol_folder, smol_gguf, cache):
    script = "import sys, logitkit; logitkit.load(sys.argv[1], n_ctx=8)"
    with ThreadPoolExecutor() as pool:
        runs = list(
            pool.map(lambda _: python("-c", script, smol_folder, LOGITKIT_CACHE=cache), "ab")
        )
    assert [run.returncode for run in runs] == [0, 0]
    assert sum(b"Converting" in run.stderr for run in runs) == 1
    (result,) = cache.glob("*.gguf")
    assert result.read_bytes()[-(10**8) :] == smol_gguf.read_bytes()[-(10**8) :]
    result.unlink()
