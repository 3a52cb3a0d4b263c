"""`load` on files and on an existing `Llama`."""

import gc
import signal

import llama_cpp
import numpy as np
import pytest
from support.tiny_gguf import write_llama, write_lora

import logitkit as lk
from logitkit import Feed
from logitkit.integrations import logits_view
from logitkit.kernels import usable_cores


def test_defaults_are_modest_and_quiet(tiny_gguf, capfd):
    engine = lk.load(tiny_gguf)
    lk.generate(engine, "hi", max_tokens=2)
    assert engine.context_length == 4096
    context = engine._parts.context.pointer
    assert llama_cpp.llama_n_threads_batch(context) == usable_cores()
    assert llama_cpp.llama_n_threads(context) == max(usable_cores() // 2, 1)
    engine.close()
    assert capfd.readouterr() == ("", "")


def test_options_take_effect(tiny_gguf):
    engine = lk.load(
        tiny_gguf.parent, file=tiny_gguf.name, n_ctx=100, n_batch=8, n_threads=3, max_sequences=3
    )
    assert (engine.context_length, engine.max_outputs, engine.max_sequences) == (100, 8, 3)
    assert llama_cpp.llama_n_threads(engine._parts.context.pointer) == 3


@pytest.mark.parametrize("options", [{"n_ctx": 1}, {"n_batch": 1}, {"max_sequences": 256}])
def test_extreme_options_can_feed_every_sequence(tiny_gguf, options):
    engine = lk.load(tiny_gguf, **options)
    feeds = [Feed(sequence, [5]) for sequence in range(engine.max_sequences)]
    assert len(engine.feed(feeds)) == engine.max_sequences


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"n_ctx": 0}, ValueError, "n_ctx"),
        ({"n_ctx": 2**32 + 5}, ValueError, "n_ctx"),
        ({"n_ctx": 200_000, "max_sequences": 1}, ValueError, "at most 131072"),
        ({"n_ctx": "512"}, TypeError, "n_ctx"),
        ({"n_threads": -1}, ValueError, "n_threads"),
        ({"n_gpu_layers": -2}, ValueError, "n_gpu_layers"),
        ({"max_sequences": 257}, ValueError, "max_sequences"),
        ({"max_sequences": 9, "n_batch": 8}, ValueError, "n_batch"),
        ({"flash_attn": "no"}, TypeError, "flash_attn"),
        ({"kv_type": "q3"}, ValueError, "kv_type"),
        ({"kv_type": "q8_0", "flash_attn": False}, ValueError, "flash_attn"),
        ({"weight_type": "q3"}, ValueError, "weight_type must be"),
        ({"weight_type": "f16"}, ValueError, "weight_type does not apply"),
        ({"revision": "main"}, ValueError, "revision does not apply"),
    ],
)
def test_bad_options(tiny_gguf, options, error, message):
    with pytest.raises(error, match=message):
        lk.load(tiny_gguf, **options)


def test_gpu_layers_need_a_gpu(tiny_gguf, monkeypatch):
    monkeypatch.setattr(llama_cpp, "llama_supports_gpu_offload", lambda: False)
    with pytest.raises(ValueError, match="no GPU"):
        lk.load(tiny_gguf, n_gpu_layers=5)


@pytest.mark.parametrize("name", ["absent.gguf", "models/absent.gguf", "/absent/folder", "a/b/c"])
def test_missing_path(name):
    with pytest.raises(FileNotFoundError, match=name):
        lk.load(name)


@pytest.mark.parametrize("size", [0, 3, 4, 20, 1000, 30_000, -1000])
def test_truncated_file(tiny_gguf, tmp_path, size):
    path = tmp_path / "cut.gguf"
    path.write_bytes(tiny_gguf.read_bytes()[:size])
    with pytest.raises(ValueError, match="not a GGUF" if 0 <= size < 4 else "truncated") as caught:
        lk.load(path)
    assert "no reason" not in str(caught.value)


def test_things_that_are_no_model(tiny_gguf, tmp_path):
    with pytest.raises(TypeError, match="model must be"):
        lk.load(None)
    with pytest.raises(ValueError, match="empty"):
        lk.load("")
    with pytest.raises(ValueError, match=r"lacks config\.json"):
        lk.load(tmp_path)
    with pytest.raises(ValueError, match=r"file=.*tiny\.gguf"):
        lk.load(tiny_gguf.parent)
    with pytest.raises(ValueError, match="cannot load"):
        lk.load(write_lora(tmp_path / "lora.gguf"))
    with pytest.raises(ValueError, match="not a decoder-only"):
        lk.load(write_llama(tmp_path / "embedder.gguf", causal=False))


def test_ctrl_c_while_llama_cpp_logs_is_not_lost(tiny_gguf, monkeypatch):
    class InterruptsOnce:
        """Stands in for a constant that the log callback compares with."""

        def __eq__(self, level):
            monkeypatch.undo()
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr("logitkit.engines.llama_cpp.native._ERROR_LEVEL", InterruptsOnce())
    with pytest.raises(KeyboardInterrupt):
        lk.load(tiny_gguf)


def test_missing_extra_is_named(python):
    script = "import sys, logitkit; sys.modules['llama_cpp'] = None; logitkit.load('x.gguf')"
    assert b'pip install ".[llama]"' in python("-c", script).stderr.splitlines()[-1]


def test_a_llama_keeps_working_for_its_owner(smol_gguf, engine):
    llm = llama_cpp.Llama(str(smol_gguf), n_ctx=256, verbose=False)
    prompt = "Once upon a time"
    expected = llm(prompt, max_tokens=8, temperature=0)["choices"][0]["text"]
    llm.reset()
    shared, text = lk.load(llm), ""
    assert shared.context_length == 256
    for chunk in llm(prompt, max_tokens=8, temperature=0, stream=True):
        text += chunk["choices"][0]["text"]
        lk.generate(shared, "Something else", max_tokens=1)
    assert text == expected == lk.generate(shared, prompt, max_tokens=8, temperature=0).text
    shared.close()
    llm.reset()
    assert llm(prompt, max_tokens=8, temperature=0)["choices"][0]["text"] == expected


def test_a_llamas_adapter_and_rope_carry_over(tiny_gguf, tmp_path):
    lora = str(write_lora(tmp_path / "lora.gguf"))
    plain = lk.load(tiny_gguf).feed([Feed(0, [5, 6, 7])]).buffers[0][0]
    for settings in ({"lora_path": lora, "lora_scale": 0.5}, {"rope_freq_base": 3.0}):
        llm = llama_cpp.Llama(str(tiny_gguf), verbose=False, **settings)
        llm.eval([5, 6, 7])
        ours = lk.load(llm).feed([Feed(0, [5, 6, 7])]).buffers[0][0]
        np.testing.assert_array_equal(ours, logits_view(llm))
        assert not np.allclose(ours, plain)


def test_an_engine_keeps_its_llama_alive_until_that_is_closed(tiny_gguf):
    engine = lk.load(llama_cpp.Llama(str(tiny_gguf), embedding=True, verbose=False))
    gc.collect()
    assert len(engine.feed([Feed(0, [5, 6])])) == 1

    llm = llama_cpp.Llama(str(tiny_gguf), verbose=False)
    engines = [lk.load(llm), lk.load(llm)]
    llm.close()
    for engine in engines:
        with pytest.raises(ValueError, match="closed"):
            engine.feed([Feed(0, [5])])
    with pytest.raises(ValueError, match="closed"):
        lk.load(llm)


@pytest.mark.parametrize(
    "option", [{"n_gpu_layers": 0}, {"file": "a.gguf"}, {"weight_type": "f16"}]
)
def test_options_that_cannot_apply_to_a_llama(tiny_gguf, option):
    with pytest.raises(ValueError, match="does not apply to a Llama"):
        lk.load(llama_cpp.Llama(str(tiny_gguf), verbose=False), **option)


def test_a_verbose_llama_still_logs(tiny_gguf, capfd):
    lk.load(tiny_gguf)
    llama_cpp.Llama(str(tiny_gguf), verbose=True).close()
    assert "llama_model_loader" in capfd.readouterr().err
