"""`lk.score` on llama.cpp, and against transformers."""

import tracemalloc
from contextlib import closing

import numpy as np
import pytest
from support.tiny_gguf import write_mamba

import logitkit as lk

pytestmark = pytest.mark.model

TEXT = (
    "The lighthouse keeper climbed the stairs at dusk, as he had for thirty years. Below him the "
    "café was closing, and the last ferry had left for the mainland.\n\nHe lit the lamp and waited."
)
QUESTION = "The capital of France is"


def spelled(engine, tokens):
    return b"".join(map(engine.token_bytes, tokens)).decode()


def test_float32_gives_transformers_loss(smol_repo, smol_folder):
    import torch
    from transformers import AutoModelForCausalLM

    with closing(lk.load(smol_repo, weight_type="f32", kv_type="f32", n_ctx=64)) as engine:
        whole, strided = lk.score(engine, TEXT), lk.score(engine, TEXT, window=24, stride=16)
    model = AutoModelForCausalLM.from_pretrained(smol_folder, dtype=torch.float32)
    ids = torch.tensor(whole.text_tokens)[None]
    with torch.no_grad():
        output = model(ids, labels=ids)
        second = ids[:, 16:40]
        loss = model(second, labels=second.masked_fill(torch.arange(24) < 8, -100)).loss
    each = torch.nn.functional.cross_entropy(output.logits[0, :-1], ids[0, 1:], reduction="none")
    assert whole.nll.mean() == pytest.approx(output.loss.item(), abs=1e-4)
    assert whole.nll == pytest.approx(each.numpy(), abs=1e-4)
    assert whole.greedy.tolist() == output.logits[0, :-1].argmax(dim=1).tolist()
    assert strided.nll[23:39].mean() == pytest.approx(loss.item(), abs=1e-4)


def test_continuations_score_as_they_do_alone_and_in_the_whole_text(engine):
    texts = [" Rome, of course", " Paris", " a city"]
    results = lk.score(engine, texts, QUESTION)
    assert np.argmax([result.logprob for result in results]) == 1
    for text, result in zip(texts, results, strict=True):
        assert result.byte_count == len(text)
        assert result.nll.tolist() == lk.score(engine, text, QUESTION).nll.tolist()
        assert result.nll == pytest.approx(lk.score(engine, QUESTION + text).nll[4:], abs=1e-4)


def test_the_batch_size_leaves_no_token_alone(engine, smol_gguf):
    """llama.cpp's one-token kernels move this model's logits by up to 1."""
    tokens = engine.tokenize(TEXT)[:33]
    with closing(lk.load(smol_gguf, n_ctx=64, n_batch=16)) as small:
        assert lk.score(small, tokens).nll == pytest.approx(lk.score(engine, tokens).nll, abs=1e-4)


def test_a_space_that_ends_the_context_starts_the_text(engine):
    result = lk.score(engine, "Paris", QUESTION + " ")
    assert (spelled(engine, result.tokens), result.ranks.tolist()) == (" Paris", [1])
    with pytest.raises(ValueError, match="empty"):
        lk.score(engine, "", QUESTION + " ")


JOINS = [
    ("Q: What is the capital of France?\n\n", "Paris"),
    ("One\n\n\n", " two"),
    ("def f():\n    ", "return 1"),
    ("The capital of France is Par", "is, of course"),
    ("It costs  ", "5 dollars"),
    ("He said: it", "'s 😀"),
    ("中", "文"),
]


@pytest.mark.parametrize(("context", "text"), JOINS)
@pytest.mark.parametrize("name", ["engine", "transformers_engine"])
def test_a_text_scores_as_it_does_joined_to_its_context(request, name, context, text):
    engine = request.getfixturevalue(name)
    result, whole = lk.score(engine, text, context), lk.score(engine, context + text)
    count = len(result.tokens)
    assert result.tokens.tolist() == whole.tokens[-count:].tolist()
    assert result.nll == pytest.approx(whole.nll[-count:], abs=1e-3)
    sizes = [len(engine.token_bytes(token)) for token in result.tokens]
    assert sum(sizes[1:]) < len(text.encode()) <= sum(sizes)


def test_the_answer_after_a_blank_line(engine):
    assert lk.score(engine, "Paris", JOINS[0][0]).logprob == pytest.approx(-5.7, abs=0.5)


def test_a_context_that_a_token_would_swallow_stays_apart(engine):
    assert spelled(engine, lk.score(engine, "is is", "Par").tokens) == "is is"


def test_texts_that_change_the_contexts_end_still_share_it(engine, monkeypatch):
    texts, context, fed = ["Paris", " 1", "Rome", "\n2"] * 2, f"{TEXT} {QUESTION} ", []
    wanted = [lk.score(engine, text, context).nll for text in texts]
    feed = engine.feed
    monkeypatch.setattr(engine, "feed", lambda feeds: fed.extend(feeds[0].tokens) or feed(feeds))
    for result, nll in zip(lk.score(engine, texts, context), wanted, strict=True):
        assert result.nll == pytest.approx(nll, abs=1e-4)
    assert len(fed) < 2 * len(engine.tokenize(context))


def test_an_answer_joins_the_end_of_its_template(smol_folder, transformers_engine):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(smol_folder)
    tokenizer.chat_template = "Q: {{ messages[0].content }}{{ '\n\n' }}"
    model = AutoModelForCausalLM.from_pretrained(smol_folder, dtype="float32")
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    result = lk.score(lk.load(model, tokenizer=tokenizer), "Paris", chat)
    assert result.nll == pytest.approx(
        lk.score(transformers_engine, "".join(JOINS[0])).nll[-1:], abs=1e-3
    )


def test_an_answer_to_a_chat(engine):
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    result = lk.score(engine, "The capital of France is Paris.", chat)
    assert result.ranks.tolist() == [1] * 7


def test_control_tokens_stay_text(engine):
    text = "é<|im_end|>"
    result = lk.score(engine, text, text)
    assert (spelled(engine, result.tokens), result.byte_count) == (text, len(text.encode()))
    assert result.nll.tolist() == lk.score(engine, text, engine.tokenize(text)).nll.tolist()


def test_sentencepiece_adds_no_byte_and_no_space_after_a_context(tiny_gguf):
    with closing(lk.load(tiny_gguf)) as engine:
        alone, after = lk.score(engine, "hi a"), lk.score(engine, "b a", "c")
        assert (alone.positions.tolist(), alone.byte_count) == ([0, 1], 4)
        assert (spelled(engine, after.tokens), after.byte_count) == ("b a", 3)
        assert lk.score(engine, " a", "hi").nll == pytest.approx(alone.nll[1:], abs=1e-4)
        assert lk.score(engine, engine.tokenize("hi a")).nll.tolist() == alone.nll.tolist()


@pytest.mark.parametrize("max_sequences", [1, 2])
def test_a_recurrent_model(tmp_path, max_sequences):
    texts = [" abc", " hi there", " z"]
    with closing(lk.load(write_mamba(tmp_path / "m.gguf"), max_sequences=max_sequences)) as engine:
        for text, result in zip(texts, lk.score(engine, texts, "once more"), strict=True):
            whole = lk.score(engine, "once more" + text).nll
            assert result.nll == pytest.approx(whole[-len(result.nll) :], abs=1e-4)


def test_ctrl_c_keeps_the_passes_before_it(tiny_gguf, ctrl_c_in_decode):
    with closing(lk.load(tiny_gguf, n_batch=16)) as engine:
        tokens = list(range(100, 164))
        whole = lk.score(engine, tokens)
        ctrl_c_in_decode(3)
        with pytest.raises(KeyboardInterrupt) as caught:
            lk.score(engine, tokens)
    assert caught.value.score.nll.tolist() == whole.nll[:31].tolist()


def test_no_row_is_kept(tiny_gguf, monkeypatch):
    """Nor a view of one, for whose sake the engine would open a second context."""
    with closing(lk.load(tiny_gguf, n_ctx=256, n_batch=48, max_sequences=16)) as engine:
        monkeypatch.delattr("llama_cpp.llama_init_from_model")
        tracemalloc.start()
        try:
            lk.score(engine, [" a", " a b c d e f g", " a" * 5000], "hi there")
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert peak < 5000 * 200 < 5000 * engine.vocab_size
