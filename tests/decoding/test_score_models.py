"""`lk.score` on llama.cpp, and against transformers."""

import tracemalloc
from contextlib import closing

import numpy as np
import pytest
from hosts.tiny_gguf import write_mamba

import logitkit as lk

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
        alone, after = lk.score(engine, "hi a"), lk.score(engine, "i a", "h")
        assert (alone.positions.tolist(), alone.byte_count) == ([0, 1], 4)
        assert (spelled(engine, after.tokens), after.byte_count) == ("i a", 3)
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
    assert caught.value.score.nll.tolist() == whole.nll[:32].tolist()


def test_no_row_is_kept(tiny_gguf, monkeypatch):
    """Nor a view of one, for whose sake the engine would open a second context."""
    with closing(lk.load(tiny_gguf, n_ctx=256, n_batch=48)) as engine:
        monkeypatch.delattr("llama_cpp.llama_init_from_model")
        tracemalloc.start()
        try:
            lk.score(engine, [" a", " a b c d e f g", " a" * 5000], "hi there")
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert peak < 5000 * 200 < 5000 * engine.vocab_size
