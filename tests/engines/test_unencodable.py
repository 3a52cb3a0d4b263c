"""A character that the vocabulary has no tokens for is never dropped unseen."""

import pytest
from gguf import TokenType
from llama_cpp import Llama
from support.tiny_gguf import write_llama
from support.tiny_transformers import make_model, make_tokenizer
from support.tiny_vocabulary import IDS
from tokenizers import models, normalizers

import logitkit as lk

TEXT, PLACE = "hi\na \x04 a", r"U\+0004 at index 5 \(line 2\)"


@pytest.fixture(params=["engine", "transformers_engine", "SentencePiece", "unknown token"])
def lacking(request, tmp_path):
    if request.param == "SentencePiece":
        respelled = {"<0x04>": ("zz", TokenType.NORMAL)}
        return lk.load(write_llama(tmp_path / "model.gguf", respelled=respelled))
    if request.param == "unknown token":
        ids = {"zz" if text == "<0x04>" else text: token for text, token in IDS.items()}
        model = models.BPE(ids, [], unk_token="<unk>", byte_fallback=True)
        return lk.load(make_model(), tokenizer=make_tokenizer(model))
    return request.getfixturevalue(request.param)


def test_the_place_is_named(lacking):
    chat = [{"role": "user", "content": "hi"}, {"role": "user", "content": TEXT}]
    for name, call in {
        "the text": lambda: lk.score(lacking, TEXT),
        "text 1: the text": lambda: lk.score(lacking, ["hi", TEXT], context="a"),
        "context: the text": lambda: lk.score(lacking, "hi", context=TEXT),
        "^the text": lambda: lk.generate(lacking, TEXT),
        "message 1": lambda: lk.generate(lacking, chat),
    }.items():
        with pytest.raises(ValueError, match=f"{name} has {PLACE}"):
            call()


def test_such_a_string_bans_and_stops_nothing(lacking):
    options = {"max_tokens": 3, "temperature": 0}
    plain = lk.generate(lacking, "hi", **options)
    odd = f"{plain.text}\x04"
    result = lk.generate(lacking, "hi", stop=odd, banned_sequences=[odd], **options)
    assert result.tokens == plain.tokens


def test_part_of_a_character_counts(engine):
    with pytest.raises(ValueError, match=r"U\+40000 at index 1"):
        engine.tokenize("a\U00040000")


def test_a_normaliser_may_respell_a_text():
    tokenizer = make_tokenizer()
    tokenizer.backend_tokenizer.normalizer = normalizers.NFKC()
    engine = lk.load(make_model(), tokenizer=tokenizer)
    assert engine.tokenize("e\u0301 \ufb01") == engine.tokenize("é fi")


def test_an_attached_llama(smol_gguf):
    with pytest.raises(ValueError, match=f"the prompt has {PLACE}"):
        lk.attach(Llama(str(smol_gguf), verbose=False))(TEXT)
