"""What is particular to the transformers Engine. test_conformance.py has the rest."""

import json
import math
import random

import numpy as np
import pytest
import torch
from support.feeding import alone, assert_close, logits
from support.tiny_transformers import make_model, make_tokenizer
from support.tiny_vocabulary import IDS
from tokenizers import decoders, models
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaModel, T5Config

import logitkit as lk
from logitkit import Feed
from logitkit.cli import main
from logitkit.engines.transformers import runner as runners


def load(model, **options):
    return lk.load(model, **{"tokenizer": make_tokenizer()} | options)


def split_model():
    model = make_model()
    model.lm_head.to("meta")
    return model


@pytest.fixture
def folder(tmp_path):
    make_model().save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_greedy_matches_transformers(name):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name)
    engine = lk.load(model, tokenizer=tokenizer, n_batch=16)
    for prompt in ["def main():", "Naïve café owners, 中文 readers and " * 3]:
        inputs = tokenizer(prompt, return_tensors="pt")
        expected = model.generate(**inputs, do_sample=False, max_new_tokens=12)[0].tolist()
        result = lk.generate(engine, prompt, temperature=0, max_tokens=12)
        assert result.prompt_tokens + result.tokens == expected
        assert prompt + result.text == tokenizer.decode(expected, skip_special_tokens=True)


def test_tokens_are_those_of_the_gguf(transformers_engine, engine):
    assert transformers_engine.vocab_size == engine.vocab_size
    for special in (False, True):
        ours, theirs = (
            [each.token_bytes(token, special=special) for token in range(engine.vocab_size)]
            for each in (transformers_engine, engine)
        )
        assert ours == theirs
    pieces, choose = [*"ab \n\n 12é中", "<|im_end|>", "{{ 1 }}"], random.Random(0).choices
    for _ in range(200):
        text = "".join(choose(pieces, k=10))
        for special in (False, True):
            assert transformers_engine.tokenize(text, special=special) == engine.tokenize(
                text, special=special
            )
        chat = [{"role": "user", "content": text}]
        assert transformers_engine.tokenize_chat(chat) == engine.tokenize_chat(chat)


def test_fuses_with_a_gguf_whose_grammars_it_lacks(transformers_engine, engine):
    fused, prompt = lk.fuse([engine, transformers_engine]), "The capital of France is"
    assert lk.generate(fused, prompt, max_tokens=1, temperature=0).text == " Paris"
    assert lk.generate(fused, prompt, grammar='root ::= " Rome"').text == " Rome"
    assert lk.score(engine, prompt, against=transformers_engine).comparison.mean_kl < 0.05
    with pytest.raises(ValueError, match=r"need llama\.cpp"):
        lk.generate(transformers_engine, prompt, grammar='root ::= "a"')


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("llama", {"attn_implementation": "eager"}),
        ("gpt2", {}),
        ("bloom", {}),
        ("mistral", {"sliding_window": 12}),
        ("gemma2", {"sliding_window": 12, "head_dim": 8}),
        ("mixtral", {}),
        ("mpt", {"max_seq_len": 41}),  # Padding would pass the end of its biases.
    ],
)
def test_ragged_batches_equal_a_plain_pass(kind, config):
    model, tokens = make_model(kind, **config), list(range(20, 61))
    engine = load(model, n_batch=16)
    first = logits(engine, Feed(0, tokens[:40], 2), Feed(1, tokens[:3], 3))
    engine.fork(0, 2)
    assert engine.truncate(2, 17) == 17
    second = logits(engine, Feed(2, tokens[17:22], 2), Feed(0, [60]), Feed(1, tokens[3:5]))
    plain = model.eval()(torch.tensor([tokens])).logits.detach()[0, :, : len(IDS)]
    assert_close(np.vstack([first, second]), plain[[38, 39, 0, 1, 2, 20, 21, 40, 4]])


def test_one_pass_computes_only_the_rows_asked_for_and_they_are_not_copied():
    model, outputs = make_model(), []
    engine = load(model)
    model.lm_head.register_forward_hook(lambda module, inputs, output: outputs.append(output))
    rows = engine.feed([Feed(0, range(12), 2), Feed(1, [5], 0), Feed(2, range(9))])
    assert [output.numel() for output in outputs] == [3 * 320]
    assert rows.buffers[0].ctypes.data == outputs[0].data_ptr()


def test_a_long_feed_does_not_pad_the_short_ones():
    model, shapes = make_model(), []
    engine = load(model)
    feeds = [Feed(0, [5]), Feed(1, range(40), 2), Feed(2, [6, 7])]
    expected = np.vstack([logits(load(model), feed) for feed in feeds])
    model.model.embed_tokens.register_forward_pre_hook(lambda _, ids: shapes.append(ids[0].shape))
    np.testing.assert_allclose(logits(engine, *feeds), expected, atol=1e-4)
    assert shapes == [(1, 40), (2, 2)]


def test_padding_of_the_output_layer_is_never_drawn_or_counted():
    model = make_model()
    engine = load(model)
    expected = lk.score(engine, "hi a").nll
    with torch.no_grad():
        model.lm_head.weight[len(IDS) :] = math.nan
    np.testing.assert_array_equal(lk.score(engine, "hi a").nll, expected)
    assert max(lk.generate(engine, "hi", max_tokens=30, top_p=0.9, seed=0).tokens) < len(IDS)


def test_nan_stays_in_its_sequence():
    model = make_model()
    engine = load(model)
    with torch.no_grad():
        model.model.embed_tokens.weight[99] = math.nan
    engine.feed([Feed(0, [99] * 9), Feed(1, [4])])
    rows = logits(engine, Feed(0, [5, 5, 5]), Feed(1, [5]))
    assert np.isnan(rows[0]).all()
    assert np.isfinite(rows[1]).all()


@pytest.mark.parametrize("passes", [0, 1, 2])
def test_ctrl_c_undoes_the_feed_and_the_model_is_left_as_it_was(passes):
    model, calls = make_model(attention_dropout=0.5), iter(range(100))
    model.model.layers[0].eval()

    def state():
        modes = [module.training for module in model.modules()]
        return modes, model.config.to_dict(), model.generation_config.to_dict(), set(vars(model))

    def interrupt(*_):
        if next(calls) == passes:
            raise KeyboardInterrupt

    before = state()
    engine = load(model, n_batch=16)
    with torch.inference_mode():
        engine.feed([Feed(0, range(60))])
    engine.truncate(0, 2)
    model.model.layers[1].mlp.register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        engine.feed([Feed(0, range(40))])
    assert engine.tokens(0) == [0, 1]
    assert_close(logits(engine, Feed(0, [6])), alone(engine, [0, 1, 6]))
    engine.close()
    assert state() == before


def test_all_end_tokens_count():
    model = make_model()
    model.generation_config.eos_token_id = [7, 9]
    assert load(model).end_tokens == {2, 7, 9}


def test_the_tokenizers_own_settings_are_ignored_and_kept():
    tokenizer = make_tokenizer()
    tokenizer.backend_tokenizer.enable_truncation(3)
    before = tokenizer.backend_tokenizer.to_str()
    assert len(load(make_model(), tokenizer=tokenizer).tokenize("hi hi hi hi hi")) == 6
    assert tokenizer.backend_tokenizer.to_str() == before


def test_a_unigram_model_keeps_control_tokens_as_text():
    pieces = ["<unk>", "<s>", "</s>", *"▁</s>"]
    tokenizer = make_tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0))
    engine = load(make_model(), tokenizer=tokenizer)
    assert b"".join(map(engine.token_bytes, engine.tokenize("</s>"))) == b" </s>"


def test_added_tokens_are_spelled_as_they_stand(smol_folder):
    tokenizer = AutoTokenizer.from_pretrained(smol_folder)
    tokenizer.add_tokens(["<café>"])
    engine = load(make_model(vocab_size=49_200), tokenizer=tokenizer)
    assert engine.tokenize("<café>") == [engine.vocab_size - 1]
    assert engine.token_bytes(engine.vocab_size - 1).decode() == "<café>"
    with pytest.raises(ValueError, match="another model"):
        load(make_model(), tokenizer=tokenizer)


@pytest.mark.parametrize("weight_type", ["bf16", "f16"])
def test_half_precision(folder, weight_type):
    exact, rounded = (
        lk.score(lk.load(folder, engine="transformers", weight_type=each), "hi a b c").nll
        for each in (None, weight_type)
    )
    assert 0 < abs(exact - rounded).max() < 0.2


def test_context_ends_where_the_rotation_would_change():
    factors = {"short_factor": [1.0] * 4, "long_factor": [2.0] * 4}
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 64, "factor": 32.0}
    assert load(make_model(rope_parameters=rope | factors)).context_length == 64


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: make_model("mamba"), "recurrent"),
        (lambda: make_model("bert"), "cannot run"),
        (lambda: make_model().to("meta"), "is on meta, but logitkit runs on the CPU and on CUDA"),
        (split_model, "weights on cpu and on meta"),
        (lambda: LlamaModel(LlamaConfig(**make_model().config.to_dict())), "no head"),
    ],
)
def test_models_that_would_run_wrongly_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        load(make())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        *[
            ({name: value}, ValueError, f"{name} does not apply")
            for name, value in {
                "device": "cpu",
                "file": "a.gguf",
                "revision": "main",
                "weight_type": "f32",
                "cache_dir": ".",
                "n_threads": 1,
                "n_gpu_layers": 0,
                "flash_attn": False,
                "kv_type": "f32",
            }.items()
        ],
        ({"engine": "torch"}, ValueError, "engine must be"),
        ({"engine": "llama.cpp"}, ValueError, "tokenizer does not apply"),
        ({"tokenizer": None}, TypeError, "needs its tokenizer"),
        ({"tokenizer": 5}, TypeError, "tokenizer must be"),
        ({"n_ctx": 2049}, ValueError, "n_ctx .* to 2048"),
        ({"n_batch": 0}, ValueError, "n_batch"),
        ({"n_batch": 2, "max_sequences": 3}, ValueError, "at least max_sequences"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        load(make_model(), **options)


def test_bad_sources(folder, tiny_gguf):
    def refused(model, message, error=ValueError, **options):
        with pytest.raises(error, match=message):
            lk.load(model, engine="transformers", **options)

    refused(tiny_gguf, "not the file")
    refused(folder / "absent", "no folder", FileNotFoundError)
    refused(folder, "weight_type must be", weight_type="q8_0")
    refused(folder, "revision does not apply", revision="main")
    refused(folder, "device must be 'cpu'", device="gpu")
    refused(folder, "device must be a string", TypeError, device=0)
    refused(folder, "device is cuda:99, but torch finds", device="cuda:99")
    refused(folder, "is on meta", device="meta")
    with pytest.raises(ValueError, match="takes n_gpu_layers"):
        lk.load(tiny_gguf, device="cpu")
    wordpiece = make_tokenizer()
    wordpiece.backend_tokenizer.decoder = decoders.WordPiece()
    refused(folder, "neither byte-level", tokenizer=wordpiece)
    make_model(num_hidden_layers=3).config.save_pretrained(folder)
    refused(folder, "lacks weights")
    T5Config().save_pretrained(folder)
    refused(folder, "encoder-decoder")
    make_model("gpt2").save_pretrained(folder / "bare")
    refused(folder / "bare", "tokenizer")


def test_code_in_a_repo_never_runs(folder):
    (folder / "own.py").write_text("raise SystemExit('it ran')")
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="code of its own"):
        lk.load(folder, engine="transformers")


def test_command_line_takes_an_engine_for_each_model(folder, tiny_gguf, capsys):
    def run(*flags):
        status = main(["generate", "hi", "--max-tokens", "3", "--json", *map(str, flags)])
        return status, *capsys.readouterr()

    status, out, _ = run("-m", folder, "--engine", "transformers")
    assert (status, json.loads(out)["models"]) == (0, [str(folder)])
    engines = ["--engine", "llama.cpp", "--engine", "transformers"]
    status, out, _ = run("-m", tiny_gguf, "-m", folder, *engines)
    assert (status, len(json.loads(out)["models"])) == (0, 2)
    status, _, err = run("-m", folder, *engines)
    assert status == 1
    assert "once for each" in err
    status, _, err = run("-m", folder, "--engine", "transformers", "--device", "cuda:99")
    assert status == 1
    assert "device is cuda:99" in err


def test_a_model_that_has_moved_is_refused():
    engine = load(model := make_model())
    model.to("meta")
    with pytest.raises(ValueError, match="moved from cpu to meta"):
        engine.feed([Feed(0, [5])])


def test_a_pass_keeps_to_the_models_device_and_reads_nothing_from_it(monkeypatch):
    """A tensor on "meta" has no values to read."""

    class OneDevice(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            tensors = [each for each in tree_leaves((args, kwargs)) if torch.is_tensor(each)]
            assert len({each.device for each in tensors if each.ndim}) <= 1, func
            return func(*args, **kwargs or {})

    monkeypatch.setattr(runners, "require_kernels", lambda *_: None)
    monkeypatch.setattr(runners.Runner, "_check_against_plain_pass", lambda _: 320)
    runner, held = runners.Runner(make_model().to("meta"), "m"), [runners.CachedSequence()] * 2
    with OneDevice():
        for feeds in (
            [Feed(0, [4, 5, 6], 0)],
            [Feed(0, [7, 8], 2), Feed(1, [4])],
            [Feed(0, [9]), Feed(1, [5])],
            [Feed(1, [6])],
        ):
            found = runner.run(feeds, held)
            assert (found.is_meta, len(found)) == (True, sum(feed.outputs for feed in feeds))
