"""No way of decoding gives a token that the model suppresses."""

import functools
import json

import numpy as np
import pytest
from llama_cpp import Llama
from support.tiny_gguf import WIDTH, write_llama
from support.tiny_transformers import make_model, make_tokenizer
from support.tiny_vocabulary import IDS

import logitkit as lk

SUPPRESSED = set(range(2, len(IDS))) - {IDS[letter] for letter in "abc"}


@pytest.fixture(scope="module")
def gguf(tmp_path_factory):
    path = tmp_path_factory.mktemp("suppressed") / "model.gguf"
    return write_llama(path, suppressed=sorted(SUPPRESSED))


def suppressing_model():
    model = make_model()
    model.generation_config.suppress_tokens = sorted(SUPPRESSED)
    return model


@pytest.fixture(params=["llama.cpp", "transformers", "fusion", "contrast"])
def engine(request, gguf, tiny_gguf):
    if request.param == "transformers":
        return lk.load(suppressing_model(), tokenizer=make_tokenizer())
    if request.param == "fusion":
        return lk.fuse([lk.load(tiny_gguf), lk.load(gguf)])
    if request.param == "contrast":
        return lk.fuse([lk.load(gguf), lk.load(tiny_gguf)], [1.5, -0.5], plausibility=0.9)
    return lk.load(gguf)


def test_decoding(engine, tiny_gguf):
    generate = functools.partial(lk.generate, engine, "hi hi hi", max_tokens=12, seed=1)
    results = [
        generate(),
        generate(temperature=0, logit_bias={IDS["z"]: 1000}),
        generate(draft="lookup", draft_length=3),
        *(
            generate(draft=lk.load(tiny_gguf), draft_length=3, draft_rule=rule)
            for rule in ("coupled", "ratio")
        ),
        *generate(n=2),
        *lk.beam_search(engine, "hi", 2, max_tokens=12),
    ]
    for result in results:
        assert len(result.tokens) == 12
        assert SUPPRESSED.isdisjoint(result.tokens)


def test_scores_are_the_models_own(gguf, tiny_gguf):
    ours, plain = (lk.score(lk.load(each), "hi zebra") for each in (gguf, tiny_gguf))
    assert ours.nll.tolist() == plain.nll.tolist()


@pytest.mark.parametrize("bias", [None, {IDS["z"]: 1000}])
def test_an_attached_llama(gguf, bias):
    llm = lk.attach(Llama(str(gguf), verbose=False))
    llm("hi", max_tokens=12, logit_bias=bias, seed=1)
    assert SUPPRESSED.isdisjoint([*llm.input_ids[llm.n_tokens - 11 : llm.n_tokens], llm.sample()])


def test_heads(gguf, tiny_gguf):
    states = np.random.default_rng(0).normal(size=(50, WIDTH)).astype(np.float32)
    for source, plain in ((gguf, tiny_gguf), (suppressing_model(), make_model())):
        head = lk.Head(source)
        assert np.array_equal(head.logits(states), lk.Head(plain).logits(states))
        assert SUPPRESSED.isdisjoint([*head.argmax(states), *head.sample(states)])


def test_a_conversion_keeps_them(checkpoint):
    config = checkpoint / "generation_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"suppress_tokens": [300]}))
    assert lk.generate(lk.load(checkpoint), "a", max_tokens=1, logit_bias={300: 99}).tokens != [300]
