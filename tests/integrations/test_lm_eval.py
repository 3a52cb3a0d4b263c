"""The harness's `logitkit` model, held to its `hf` model on the same float32 weights."""

import json

import pytest
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from support.tiny_vocabulary import IDS

import logitkit as lk
from logitkit.integrations.lm_eval import LogitkitLM

LENGTH = 48
STORY = "The ferry left late because of fog, and nobody on board seemed to mind. " * 7
QUESTION = "Question: What is the capital of France?\nAnswer:"
PAIRS = [
    *((QUESTION, each) for each in (" Paris", " a small town in Italy", " Rome")),
    ("The capital of France is ", "Paris"),
    ("", "Once upon a time"),
    ("<|im_start|>user\nHi<|im_end|>\n", "<|im_start|>assistant"),
    (STORY, " The ferry left late"),
    ("Café: ", "crème brûlée 🦙"),
]


def instances(kind, cases):
    return [Instance(kind, {}, arguments, index) for index, arguments in enumerate(cases)]


@pytest.fixture(scope="module")
def hf(smol_repo):
    """torch's float32 softmax is itself off by 1e-5 a token, which adds up over a long text."""
    return HFLM(
        smol_repo, dtype="float32", softmax_dtype="float64", device="cpu", max_length=LENGTH
    )


@pytest.fixture(scope="module", params=["weight_type=f32", "engine=transformers"])
def ours(request, smol_repo):
    arguments = f"pretrained={smol_repo},max_length={LENGTH},{request.param}"
    return LogitkitLM.create_from_arg_string(arguments, {"batch_size": 1, "device": "cpu"})


def test_loglikelihood(ours, hf):
    requests = instances("loglikelihood", PAIRS)
    (values, greedy), (expected, wanted) = (
        zip(*model.loglikelihood(requests), strict=True) for model in (ours, hf)
    )
    assert values == pytest.approx(expected, abs=1e-3)
    assert greedy == wanted
    assert set(greedy) == {False, True}


def test_rolling_windows(ours, hf):
    requests = instances("loglikelihood_rolling", [(STORY,), ("Hi",)])
    expected = hf.loglikelihood_rolling(requests)
    assert ours.loglikelihood_rolling(requests) == pytest.approx(expected, abs=1e-3)


def test_generate_until(ours, hf):
    chat = [{"role": "user", "content": "Say hi."}]
    prompt = ours.apply_chat_template(chat)
    assert prompt == hf.apply_chat_template(chat)
    cases = [
        (QUESTION, {"until": ["\n", "."], "max_gen_toks": 12}),
        (STORY, {"until": "fog", "max_gen_toks": 10, "do_sample": False}),
        (prompt, {"until": ["<|im_end|>"], "max_gen_toks": 8}),
    ]
    requests = instances("generate_until", cases)
    assert ours.generate_until(requests) == hf.generate_until(requests)


def test_samples_differ_and_a_bad_option_raises(tiny_gguf):
    model, options = LogitkitLM(str(tiny_gguf)), {"max_gen_toks": 9, "temperature": 1.0}
    assert len(set(model.generate_until(instances("generate_until", [("hi", options)] * 4)))) > 1
    assert model.generate_until(instances("generate_until", [("hi", options | {"num_beams": 1})]))
    for name in ("num_beams", "temprature"):
        with pytest.raises((TypeError, ValueError), match=name):
            model.generate_until(instances("generate_until", [("hi", options | {name: 2})]))


def test_a_continuation_that_merges_into_its_context_is_still_scored(engine):
    ((found, _),) = LogitkitLM(engine).loglikelihood(instances("", [("I saw the cat", "s")]))
    tokens = [engine.tokenize(text) for text in ("s", "I saw the cat")]
    assert found == lk.score(engine, *tokens).logprob < -1


def test_a_chat_keeps_its_tokens_under_sentencepiece(tiny_gguf):
    model = LogitkitLM(str(tiny_gguf))
    chat = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "a"}] * 2
    tokens = model.tok_encode(model.apply_chat_template(chat))
    assert (tokens, model.prefix_token_id) == (model.engine.tokenize_chat(chat), IDS["<s>"])


def test_a_fusion(tiny_gguf):
    arguments = f"pretrained={tiny_gguf};{tiny_gguf},weights=3;-1,plausibility=0"
    ((found, _),) = LogitkitLM.create_from_arg_string(arguments).loglikelihood(
        instances("loglikelihood", [("hi", " a b")])
    )
    fused = lk.fuse([lk.load(tiny_gguf), lk.load(tiny_gguf)], [3, -1], plausibility=0)
    assert found == pytest.approx(lk.score(fused, " a b", "hi").logprob)
    assert found != pytest.approx(lk.score(lk.load(tiny_gguf), " a b", "hi").logprob)


def test_the_command_runs_a_local_task(python, smol_gguf, engine, tmp_path):
    rows = [
        {"text": "The capital of France is", "choices": ["a fish", "Paris"], "gold": 1},
        {"text": "Cats like to drink", "choices": ["milk", "of the"], "gold": 1},
    ]
    (data := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}},
        "test_split": "test",
        "output_type": "multiple_choice",
        **{"doc_to_text": "text", "doc_to_choice": "choices", "doc_to_target": "gold"},
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "local.yaml").write_text(json.dumps(task))
    flags = ["--model_args", f"pretrained={smol_gguf}", "--tasks", tmp_path / "local.yaml"]
    done = python(
        *("-m", "logitkit", "eval", *flags, "--output_path", tmp_path / "out"),
        HF_DATASETS_CACHE=tmp_path / "cache",
        HF_DATASETS_OFFLINE=1,
    )
    assert done.returncode == 0, done.stderr
    (path,) = tmp_path.glob("out/**/results*.json")
    assert json.loads(path.read_text())["results"]["local"]["acc,none"] == 0.5
