"""Models inside wrappers, adapters' folders, and releases of transformers that are too old."""

import peft
import pytest
import torch
import transformers as hf
from support.feeding import assert_close, logits
from support.tiny_transformers import make_model, make_tokenizer

import logitkit as lk

TOKENS = [1, 260, 261, 262]


def with_lora(model):
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False
    )
    return peft.get_peft_model(model, config).eval()


def mistral3():
    text = make_model("mistral", head_dim=8).config
    vision = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 8}
    vision = hf.PixtralVisionConfig(intermediate_size=16, **vision)
    config = hf.Mistral3Config(text_config=text, vision_config=vision, image_token_index=319)
    return hf.Mistral3ForConditionalGeneration(config).eval()


def assert_same_logits(engine, model):
    with torch.no_grad():
        wanted = model(input_ids=torch.tensor([TOKENS])).logits[0, :, : engine.vocab_size]
    assert_close(logits(engine, lk.Feed(0, TOKENS, len(TOKENS))), wanted.numpy())


@pytest.mark.parametrize(
    "make",
    [
        lambda: with_lora(make_model()),
        lambda: torch.compile(make_model().eval(), backend="eager"),
        lambda: torch.compile(with_lora(make_model()), backend="eager"),
        mistral3,
    ],
    ids=["PEFT", "compiled", "both", "mistral3"],
)
def test_load_and_attach(make):
    model = make()
    engine = lk.load(model, tokenizer=make_tokenizer())
    assert_same_logits(engine, model)
    given = {"input_ids": torch.tensor([TOKENS]), "max_new_tokens": 6, "do_sample": True, "seed": 3}
    assert lk.attach(model) is model
    drawn = model.generate(**given, top_k=0, suppress_tokens=list(range(engine.vocab_size, 320)))
    assert (
        drawn[0, len(TOKENS) :].tolist() == lk.generate(engine, TOKENS, max_tokens=6, seed=3).tokens
    )
    assert lk.detach(model) is model
    with pytest.raises(ValueError, match="seed"):
        model.generate(**given)


@pytest.mark.parametrize("engine", [None, "transformers"])
def test_a_lora_folder(tmp_path, engine):
    make_model().save_pretrained(tmp_path / "base")
    make_tokenizer().save_pretrained(tmp_path / "base")
    model = with_lora(hf.AutoModelForCausalLM.from_pretrained(tmp_path / "base"))
    model.save_pretrained(tmp_path / "lora")
    assert_same_logits(lk.load(tmp_path / "lora", engine=engine), model)


def test_a_mistral3_folder(tmp_path):
    (model := mistral3()).save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)
    assert_same_logits(lk.load(tmp_path, engine="transformers"), model)
    with pytest.raises(ValueError, match='engine="transformers"'):
        lk.load(tmp_path)


def test_an_adapter_that_acts_on_the_prompt_is_refused():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(ValueError, match="acts on the prompt"):
        lk.load(peft.get_peft_model(make_model(), config), tokenizer=make_tokenizer())


@pytest.mark.parametrize(
    ("module", "call", "floor"),
    [
        ("transformers", "load('a/b', engine='transformers')", "transformers 5.17"),
        ("transformers", "for_transformers()", "transformers 5.17"),
        ("llama_cpp", "load('a.gguf')", "llama-cpp-python 0.3.36"),
    ],
)
def test_an_old_release_is_named_with_the_oldest_that_works(python, tmp_path, module, call, floor):
    (tmp_path / f"{module}.py").write_text("__version__ = '0.3.9'")
    errors = python("-c", f"import logitkit; logitkit.{call}", PYTHONPATH=tmp_path).stderr.decode()
    assert f"needs {floor} or newer, but 0.3.9 is installed" in errors.splitlines()[-1]


@pytest.fixture
def base(tmp_path):
    make_model().save_pretrained(tmp_path / "base")
    make_tokenizer().save_pretrained(tmp_path / "base")
    return tmp_path / "base"


@pytest.mark.filterwarnings("ignore")
def test_an_adapter_for_other_weights_is_refused(base, tmp_path):
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(hf.AutoModel.from_pretrained(base), config).save_pretrained(
        tmp_path / "lora"
    )
    with pytest.raises(ValueError, match="lacks weights"):
        lk.load(tmp_path / "lora")


@pytest.mark.filterwarnings("ignore")
def test_an_adapters_own_tokens_and_generation_config(base, tmp_path):
    tokenizer, model = make_tokenizer(), hf.AutoModelForCausalLM.from_pretrained(base)
    tokenizer.add_tokens([f"<new{i}>" for i in range(40)])
    model.resize_token_embeddings(len(tokenizer))
    model = with_lora(model)
    model.generation_config = hf.GenerationConfig(suppress_tokens=[265], eos_token_id=[2, 270])
    for each in (model, tokenizer, model.config, model.generation_config):
        each.save_pretrained(tmp_path / "lora")
    for engine in (lk.load(tmp_path / "lora"), lk.load(model, tokenizer=tokenizer)):
        assert_same_logits(engine, model)
        assert (engine.suppressed_tokens, engine.end_tokens) == ({265}, {2, 270})
