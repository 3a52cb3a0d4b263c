"""`lk.score` on engines whose logits are known."""

import math

import numpy as np
import pytest
from decoding.hash_engine import BOS, LETTERS, HashEngine
from hypothesis import given, settings, strategies as st
from scipy import special, stats

import logitkit as lk

TEXT = "badcafegabedfacedcabbage"


def logprobs_after(engine, tokens):
    return special.log_softmax(engine.row(tokens).astype(float))


def written_down(*rows):
    """The row after n tokens is `rows[n - 1]`, or the last. Other tokens are at -inf."""
    engine = HashEngine()

    def row(tokens):
        values = rows[min(len(tokens), len(rows)) - 1]
        if isinstance(values, BaseException):
            raise values
        return np.pad(np.float32(values), (0, BOS + 1 - len(values)), constant_values=-np.inf)

    engine.row = row
    return engine


@pytest.mark.parametrize("bos", [[], [1]])
@pytest.mark.parametrize("offset", [0, 430])
def test_each_token_is_scored_on_the_row_before_it(bos, offset):
    engine = written_down(*np.add([[5, 0], [0, 5], [5, 0]], offset))
    engine.tokenize = lambda text, **_: bos
    result = lk.score(engine, [1, 0, 1])
    assert (result.positions.tolist(), result.tokens.tolist()) == ([1, 2], [0, 1])
    assert result.nll == pytest.approx([math.log1p(math.exp(-5))] * 2, abs=1e-5)


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.data())
def test_windows_chunks_and_the_shared_cache_give_the_definitions_values(data):
    draw = data.draw
    engine = HashEngine(
        bos=draw(st.booleans()),
        recurrent=draw(st.booleans()),
        max_outputs=draw(st.integers(1, 6)),
        max_sequences=draw(st.integers(1, 3)),
    )
    window = draw(st.integers(2, 14))
    stride = draw(st.integers(1, window))
    context = draw(st.text(LETTERS, max_size=16))
    texts = draw(st.lists(st.text(LETTERS, min_size=2, max_size=16), min_size=1, max_size=3))
    results = lk.score(engine, texts, context, 3, window=window, stride=stride)

    before = engine.tokenize(context)
    for text, result in zip(texts, results, strict=True):
        tokens = before + engine.tokenize(text, start=False)
        expected = {}
        for at in range(len(before), len(tokens)):
            start = next(s for s in range(0, at + 1, stride) if at < s + window)
            if seen := tokens[start:at]:
                expected[at] = logprobs_after(engine, [BOS, *seen[1:]] if engine.bos else seen)
        rows, targets = np.array([*expected.values()]), [tokens[at] for at in expected]
        own = rows[range(len(rows)), targets]
        assert result.positions.tolist() == [at - len(before) for at in expected]
        assert result.tokens.tolist() == result.text_tokens[result.positions].tolist() == targets
        assert result.nll == pytest.approx(-own, abs=1e-5)
        assert result.ranks.tolist() == (1 + (rows > own[:, None]).sum(axis=1)).tolist()
        assert result.greedy.tolist() == rows.argmax(axis=1).tolist()
        assert result.top_ids.tolist() == np.argsort(-rows)[:, :3].tolist()
        assert result.top_logprobs == pytest.approx(-np.sort(-rows)[:, :3], abs=1e-5)
        assert (result.byte_count, result.window, result.stride) == (len(targets), window, stride)


def test_figures():
    result = lk.score(HashEngine(context_length=10), TEXT)
    assert (result.window, result.stride, result.comparison) == (10, 5, None)
    assert result.top_ids.shape == result.top_logprobs.shape == (len(TEXT) - 1, 0)
    assert result.logprob == pytest.approx(-result.nll.sum())
    assert result.perplexity == pytest.approx(np.exp(result.nll.mean()))
    assert result.perplexity_error == pytest.approx(result.perplexity * stats.sem(result.nll))
    assert result.bits_per_byte == pytest.approx(result.nll.mean() / math.log(2))
    assert math.isnan(lk.score(HashEngine(), "ab").perplexity_error)
    assert math.isnan(lk.score(HashEngine(), [0, BOS]).bits_per_byte)


def test_llama_cpps_chunking_scores_the_second_half_of_whole_windows():
    engine = HashEngine(bos=True)
    result = lk.score(engine, TEXT, window=10, chunking="llama.cpp")
    assert (result.positions + 1).tolist() == [6, 7, 8, 9, 16, 17, 18, 19]
    tokens = engine.tokenize(TEXT)
    expected = logprobs_after(engine, [BOS, *tokens[11:19]])[tokens[19]]
    assert result.nll[-1] == pytest.approx(-expected, abs=1e-5)


@pytest.mark.parametrize("recurrent", [False, True])
def test_a_context_is_read_once_for_all_texts(recurrent):
    engine = HashEngine(recurrent=recurrent)
    lk.score(engine, ["ab", [2], "def"], TEXT)
    assert engine.fed == len(TEXT) + 1 + 0 + 2


def test_forms_of_tokens(torch):
    engine, tokens = HashEngine(), [1, 0, 3]
    expected = lk.score(engine, "bad").nll.tolist()
    for form in (tokens, tuple(tokens), iter(tokens), np.int32(tokens), torch.tensor(tokens)):
        assert lk.score(engine, form).nll.tolist() == expected
    for form in (["bad", tokens], np.array([tokens] * 2), torch.tensor([tokens] * 2)):
        assert [each.nll.tolist() for each in lk.score(engine, form)] == [expected] * 2


def test_a_token_that_is_ruled_out():
    result = lk.score(written_down([0, 0]), "abca", top=3)
    assert result.nll.tolist() == pytest.approx([math.log(2), math.inf, math.log(2)])
    assert result.ranks.tolist() == [2, -1, 1]
    assert result.top_ids[0].tolist() == [0, 1, -1]
    assert result.perplexity == result.bits_per_byte == math.inf
    assert math.isnan(result.perplexity_error)
    assert lk.score(written_down([0, -1e4]), "ab").perplexity == math.inf


def test_comparison_is_the_divergence_from_the_reference():
    model, reference = HashEngine(0, max_outputs=3), HashEngine(1, padding=5, context_length=30)
    result = lk.score(model, TEXT, against=reference)
    comparison, tokens = result.comparison, model.tokenize(TEXT)
    p, q = (
        np.exp([logprobs_after(engine, tokens[:at]) for at in range(1, len(tokens))])
        for engine in (reference, model)
    )
    kl = stats.entropy(p, q, axis=1)
    assert result.window == 30
    assert comparison.kl == pytest.approx(kl, rel=1e-4)
    assert comparison.mean_kl == pytest.approx(kl.mean(), rel=1e-4)
    assert comparison.mean_kl_error == pytest.approx(stats.sem(kl), rel=1e-4)
    assert 0 < comparison.top1_agreement == np.mean(p.argmax(axis=1) == q.argmax(axis=1))
    assert comparison.reference.nll.tolist() == lk.score(reference, TEXT).nll.tolist()


@pytest.mark.parametrize(
    ("model", "reference", "kl"),
    [
        ([1, 2, 3], [1, 2, 3], 0),
        ([0, 0], [0], math.log(2)),
        ([0], [0, 0], math.inf),
        ([0], [0, -500], math.inf),
        ([0, -500], [0, 0], 250 - math.log(2)),
        ([16, 16 + 2**-7], [16, 16], math.log(math.cosh(2**-8))),
    ],
)
def test_extreme_divergences(model, reference, kl):
    result = lk.score(written_down(model), "aa", against=written_down(reference))
    assert result.comparison.mean_kl == pytest.approx(kl, rel=5e-3, abs=0)


def test_vocabularies_may_differ_in_padding_alone():
    model, wider, swapped = HashEngine(), HashEngine(), HashEngine()
    wider.pieces.append(b"")
    wider.vocab_size += 1
    assert lk.score(model, TEXT, against=wider).comparison.mean_kl < 1e-6
    with pytest.raises(ValueError, match="a token id must be from 0 to 7, got 8"):
        lk.score(wider, [0, 8], against=model)
    swapped.pieces[1:3] = [b"c", b"b"]
    with pytest.raises(ValueError, match=r"cannot be compared: token 1 is 'b'.*'c'"):
        lk.score(model, TEXT, against=swapped)


def test_a_fusion_is_scored_on_its_merged_rows():
    first, second = HashEngine(0), HashEngine(1, padding=0)
    tokens = first.tokenize(TEXT)
    a, b = (np.array([e.row(tokens[:at]) for at in range(1, len(tokens))]) for e in (first, second))
    merged = np.where(a >= a.max(axis=1, keepdims=True) + math.log(0.1), 2 * a - b, -np.inf)
    expected = -special.log_softmax(merged, axis=1)[range(len(a)), tokens[1:]]
    assert 0 < np.isinf(expected).sum() < len(expected)
    assert lk.score(lk.fuse([first, second], [2, -1]), TEXT).nll == pytest.approx(
        expected, abs=1e-4
    )


def test_guidance_replaces_the_context_for_each_text():
    engine = HashEngine()
    guided = lk.fuse([engine, engine], [2, -1], plausibility=0, prompts=[None, [6]])
    for result in lk.score(guided, ["ab", "cd"], "fade"):
        first, second = result.tokens
        row = 2 * engine.row([5, 0, 3, 4, first]) - engine.row([6, first])
        assert result.nll[1] == pytest.approx(-special.log_softmax(row)[second], abs=1e-4)


def test_a_member_that_dropped_out_is_named():
    fused = lk.fuse([HashEngine(), written_down(RuntimeError("broken"))], fallback=True)
    (reason,) = lk.score(fused, TEXT).fallbacks
    assert "broken" in reason


def test_an_engine_in_two_uses_is_refused():
    engine = HashEngine()
    with pytest.raises(ValueError, match="the engine itself"):
        lk.score(engine, TEXT, against=engine)
    fused = lk.fuse([engine, HashEngine(1)])
    for model, reference in [(fused, engine), (engine, fused), (fused, lk.fuse([engine]))]:
        with pytest.raises(ValueError, match="its own member"):
            lk.score(model, TEXT, against=reference)
    assert engine.version == HashEngine().version
    with pytest.raises(RuntimeError, match="used for something else"):
        lk.score(engine, TEXT, progress=lambda *_: engine.truncate(0, 1))


def test_progress_counts_the_scored_tokens_of_all_texts():
    calls = []
    lk.score(HashEngine(), [TEXT, "abc"], window=8, progress=lambda *call: calls.append(call))
    done, totals = zip(*calls, strict=True)
    assert set(totals) == {done[-1]} == {len(TEXT) - 1 + 2}
    assert len(done) > 2
    assert list(done) == sorted(set(done))


def test_an_exception_carries_the_scores_so_far():
    engine = written_down(*[[0, 0]] * 5, KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt) as caught:
        lk.score(engine, ["ab", "ab" * 4, "ba"])
    assert [len(each.nll) for each in caught.value.score] == [1, 4, 1]
    assert "nan" in repr(caught.value.score[2])
    with pytest.raises(lk.LogitsError, match="NaN") as caught:
        lk.score(written_down(*[[0, 0]] * 5, [0, math.nan]), "ab" * 4)
    assert (caught.value.row, caught.value.score.positions.tolist()) == (6, [1, 2, 3])


@pytest.mark.parametrize(
    ("text", "options", "error", "message"),
    [
        ("", {}, ValueError, "the text is empty"),
        ([], {"context": "a"}, ValueError, "the text is empty"),
        (["ab", ""], {}, ValueError, "text 1 is empty"),
        ("a", {}, ValueError, "one token, and the first token has no score"),
        ("a", {"context": "ab", "window": 2, "stride": 2}, ValueError, "smaller stride"),
        (b"ab", {}, TypeError, "text_or_tokens must be"),
        (None, {}, TypeError, "text_or_tokens must be"),
        (["ab", 1], {}, TypeError, "text 1 must be"),
        ([{"role": "user", "content": "a"}], {}, TypeError, "text 0 must be"),
        ([0, 1.0], {}, TypeError, "a token id"),
        ([0, -100], {}, ValueError, "a token id"),
        ("ab", {"context": 3}, TypeError, "context must be"),
        ("ab", {"context": [99]}, ValueError, "a token id"),
        ("ab", {"top": 9}, ValueError, "top must be from 0 to 8"),
        ("ab", {"window": 1}, ValueError, "window must be at least 2"),
        ("ab", {"window": 65}, ValueError, "larger n_ctx"),
        ("ab", {"window": 4, "stride": 5}, ValueError, "stride must be from 1 to 4"),
        ("ab", {"chunking": "hf"}, ValueError, "chunking must be"),
        ("ab", {"chunking": "llama.cpp"}, ValueError, "2 tokens.*whole windows of 64"),
        ("ab", {"chunking": "llama.cpp", "stride": 2}, ValueError, "takes no stride"),
        ("ab", {"chunking": "llama.cpp", "context": "a"}, ValueError, "takes no context"),
        ("ab", {"against": "model.gguf"}, TypeError, "expected an engine"),
        ("ab", {"progress": "bar"}, TypeError, "progress must be"),
    ],
)
def test_bad_input_is_refused_before_the_model_runs(text, options, error, message):
    engine = HashEngine()
    with pytest.raises(error, match=message):
        lk.score(engine, text, **options)
    assert engine.version == 0
