"""Fusion, on engines whose logits are a function of their history, and on the real models."""

import json
from contextlib import closing

import numpy as np
import pytest
from decoding.hash_engine import PIECES, NamedEngine
from decoding.table_engine import TableEngine

import logitkit as lk
from logitkit import reference
from logitkit.cli import main

CHAT = [{"role": "user", "content": "Name three rivers."}]


def by_hand(row_after, prompt, count, **settings):
    sampler = reference.Sampler(1, **settings)
    sampler.reset(prompt)
    for _ in range(count):
        sampler.sample(row_after(list(sampler.tokens)))
    return sampler.tokens


def plausible(merged, first, share):
    return np.where(reference.filter_logits(first, min_p=share) > -np.inf, merged, -np.inf)


def tokens_of(engine, prompt=(0, 1), count=20, **settings):
    return lk.generate(engine, list(prompt), max_tokens=count, seed=1, **settings).tokens


@pytest.mark.parametrize(
    ("weights", "mode", "options", "share"),
    [
        (None, "logits", {}, 0),
        ([7, 3], "logits", {}, 0),
        ([7, 3], "probs", {}, 0),
        ([7, 3], "probs", {"plausibility": 0.3}, 0.3),
        ([1.5, -0.5], "logits", {}, 0.1),
        ([1.5, -0.5], "logits", {"plausibility": 0}, 0),
        ([0, 1], "logits", {"plausibility": 0.2}, 0.2),
    ],
)
def test_it_draws_from_a_numpy_merge(weights, mode, options, share):
    a, b = NamedEngine("a"), NamedEngine("b")

    def row_after(tokens):
        rows = [engine.row([0, 1, *tokens]) for engine in (a, b)]
        return plausible(reference.merge(rows, weights, mode), rows[0], share)

    fused = lk.fuse([a, b], weights, mode, **options)
    assert tokens_of(fused, top_p=0.9) == by_hand(row_after, [0, 1], 20, top_p=0.9)


def test_a_member_of_weight_0_is_not_run():
    a, b = NamedEngine("a"), NamedEngine("b", end_tokens=range(8))
    result = lk.generate(lk.fuse([a, b], [1, 0]), [0, 1], max_tokens=20, seed=1)
    assert (result.tokens, result.models, b.calls) == (tokens_of(a), ("a",), 0)


def test_the_result_names_what_made_it():
    result = lk.generate(
        lk.fuse([NamedEngine("a"), NamedEngine("b")], mode="probs"), [0], max_tokens=3
    )
    assert (result.models, result.method, result.fallbacks) == (("a", "b"), "probs", ())
    assert result.latency > 0
    alone = lk.generate(NamedEngine("a"), [0], max_tokens=1)
    assert (alone.models, alone.method) == (("a",), "single")


def test_guidance_is_one_model_with_two_prompts():
    a = NamedEngine("a")

    def row_after(tokens):
        rows = [a.row([0, 1, *tokens]), a.row([5, 6, 7, *tokens])]
        return plausible(reference.merge(rows, [2, -1]), rows[0], 0.1)

    guided = lk.fuse([a, a], [2, -1], prompts=[None, [5, 6, 7]])
    assert tokens_of(guided) == by_hand(row_after, [0, 1], 20)
    assert (a.calls, guided.max_sequences, guided.context_length) == (20, 64, 30)


def test_a_fusion_of_fusions():
    a, b = NamedEngine("a"), NamedEngine("b")
    inner = lk.fuse([a, b], [2, -1])

    def inner_row(history):
        rows = [a.row(history), b.row(history)]
        return plausible(reference.merge(rows, [2, -1]), rows[0], 0.1)

    c = NamedEngine("c")
    wanted = by_hand(
        lambda t: reference.merge([inner_row([0, 1, *t]), c.row([0, 1, *t])]), [0, 1], 20
    )
    result = lk.generate(lk.fuse([inner, c]), [0, 1], max_tokens=20, seed=1)
    assert (result.tokens, result.models) == (wanted, ("a", "b", "c"))


def test_fork_and_truncate_with_a_second_prompt():
    a = NamedEngine("a")
    fused = lk.fuse([a, a], prompts=[None, [7]])

    def check(rows, *texts):
        wanted = [(a.row([0, 1, *text]) + a.row([7, *text])) / 2 for text in texts]
        np.testing.assert_allclose(lk.merge([rows]), wanted, atol=1e-6)

    assert len(fused.feed([lk.Feed(0, [0], 0)])) == 0
    fused.fork(0, 1)
    rows = fused.feed([lk.Feed(0, [1, 2], 2), lk.Feed(1, [1])])
    check(rows, [], [2], [])
    fused.fork(0, 2)
    assert fused.truncate(0, 2) == 2
    check(fused.feed([lk.Feed(2, [4]), lk.Feed(0, [3])]), [2, 4], [3])
    assert fused.truncate(2, 1) == 1
    check(fused.feed([lk.Feed(2, [1])]), [])
    assert [fused.tokens(i) for i in range(3)] == [[0, 1, 3], [0, 1], [0, 1]]
    with pytest.raises(ValueError, match="expired"):
        lk.argmax(rows)


def test_a_member_that_cannot_step_back_makes_all_start_again():
    a, b = NamedEngine("a"), NamedEngine("b")
    b.truncate = lambda sequence, length: TableEngine.truncate(b, sequence, 0)
    fused = lk.fuse([a, b])
    fused.feed([lk.Feed(0, [1, 2, 3])])
    assert (fused.truncate(0, 2), fused.tokens(0), a.tokens(0)) == (0, [], [])


def test_a_member_used_elsewhere_is_noticed():
    a = NamedEngine("a")
    fused = lk.fuse([a, NamedEngine("b")])
    before = tokens_of(fused)
    tokens_of(a, prompt=[3])
    with pytest.raises(RuntimeError, match="a was used outside its fusion"):
        fused.feed([lk.Feed(0, [1])])
    tokens_of(a, prompt=[3])
    assert tokens_of(fused) == before


def test_a_failing_member_raises_and_the_text_is_kept():
    a, b = NamedEngine("a"), NamedEngine("b", fails_at=7)
    fused = lk.fuse([a, b])
    with pytest.raises(OSError, match="out of order") as raised:
        tokens_of(fused)
    assert "member b" in raised.value.__notes__[0]
    assert a.tokens(0) == b.tokens(0) == fused.tokens(0)
    assert raised.value.generation.tokens == tokens_of(fused, count=5)


@pytest.mark.parametrize(("failure", "cause"), [(None, "out of order"), (np.nan, "NaN")])
@pytest.mark.parametrize(("weights", "rest"), [([1, 5, 3], [1, 3]), ([2, 0.5, -1], [3, -1.5])])
def test_fallback(failure, cause, weights, rest):
    engines = [NamedEngine("a"), NamedEngine("b", fails_at=7, failure=failure), NamedEngine("c")]

    def row_after(tokens):
        rows = [engine.row([0, 1, *tokens]) for engine in engines]
        return reference.merge(*((rows, weights) if len(tokens) < 5 else (rows[::2], rest)))

    fused = lk.fuse(engines, weights, fallback=True, plausibility=0)
    result = lk.generate(fused, [0, 1], max_tokens=20, seed=1)
    assert result.tokens == by_hand(row_after, [0, 1], 20)
    (reason,) = result.fallbacks
    assert reason.startswith("b failed after 6 tokens")
    assert cause in reason
    again = lk.generate(fused, [0, 1], max_tokens=3)
    assert (again.models, again.fallbacks) == (("a", "b", "c"), ())


def test_no_fallback_onto_a_negative_model_alone():
    fused = lk.fuse([NamedEngine("a", fails_at=4), NamedEngine("b")], [2, -1], fallback=True)
    with pytest.raises(OSError, match="out of order"):
        tokens_of(fused)


def test_vocabularies_are_compared_by_bytes():
    a = NamedEngine("a", [*PIECES, b""])
    padded = NamedEngine("b", [*PIECES, b"[PAD8]", b"[PAD9]", b""])
    swapped = NamedEngine("c", [b"a", b"b", b"d", b"c", *PIECES[4:], b""])
    assert lk.incompatibility([a, padded]) is None
    for mode in "logits", "probs":
        assert max(tokens_of(lk.fuse([padded, a], mode=mode), count=50, temperature=9)) == 8
    assert lk.incompatibility([a, padded, swapped]) == "token 2 is 'c' in a, but 'd' in c"
    with pytest.raises(ValueError, match="token 8 is absent in a, but 'i' in d"):
        lk.fuse([a, NamedEngine("d", [*PIECES, b"i"])])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"weights": [1]}, ValueError, r"one value per model \(2\), got 1"),
        ({"weights": [0, 0]}, ValueError, "not all 0"),
        ({"weights": [2, -1], "mode": "probs"}, ValueError, "weights must be >= 0"),
        ({"mode": "vote"}, ValueError, "mode must be"),
        ({"plausibility": 2}, ValueError, r"plausibility must be in \[0, 1\], got 2"),
        ({"prompts": "no"}, ValueError, "prompts must have an entry for each"),
        ({"prompts": [None, []]}, ValueError, r"prompts\[1\] is empty"),
        ({"engines": ["a.gguf"]}, TypeError, "engines must come from logitkit.load"),
        ({"engines": []}, ValueError, "at least one"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        lk.fuse(**{"engines": [NamedEngine("a"), NamedEngine("b")], **options})


@pytest.fixture(scope="module")
def larger(smol_repo):
    with closing(lk.load("HuggingFaceTB/SmolLM2-360M-Instruct", n_ctx=256)) as loaded:
        yield loaded


def test_real_models(engine, larger):
    settings = {"max_tokens": 12, "seed": 1, "top_p": 0.95}
    alone = lk.generate(engine, CHAT, **settings)
    assert lk.generate(lk.fuse([engine, larger], [1, 0]), CHAT, **settings).tokens == alone.tokens
    fused = lk.generate(lk.fuse([engine, larger], [0.7, 0.3]), CHAT, **settings)
    assert fused.models == (engine.name, larger.name)

    def row_after(tokens):
        feeds = [lk.Feed(0, tokens[-1:] or fused.prompt_tokens)]
        rows = [each.feed(feeds).buffers[0][0].astype(np.float64) for each in (engine, larger)]
        return 0.7 * rows[0] + 0.3 * rows[1]

    for each in engine, larger:
        each.truncate(0, 0)
    assert fused.tokens == by_hand(row_after, fused.prompt_tokens, len(fused.tokens), top_p=0.95)


def test_contrastive_decoding_follows_a_grammar(engine, larger):
    contrast = lk.fuse([larger, engine], [1.5, -0.5], plausibility=1e-6)
    result = lk.generate(
        contrast, "The capital of France is", grammar='root ::= " Paris" | " Rome"', temperature=0
    )
    assert (result.text, result.finish_reason) == (" Paris", "end")


def test_a_real_member_closed_mid_text(engine, smol_gguf, tiny_gguf):
    first = lk.load(smol_gguf, n_ctx=128)
    chunks = lk.stream(
        lk.fuse([first, engine], fallback=True), "1, 2, 3,", max_tokens=9, temperature=0
    )
    text = next(chunks)
    first.close()
    assert text + "".join(chunks) == " 4, 5, 6,"
    assert "is closed" in chunks.generation.fallbacks[0]
    with closing(lk.load(tiny_gguf)) as tiny:
        assert lk.incompatibility([engine, tiny]).startswith("token 0 is '<|endoftext|>' in ")


def test_command_line(engine, smol_gguf, larger, capfd):
    def run(*flags):
        common = ["--json", "--max-tokens", "8", "--temperature", "0", "--n-ctx", "256"]
        assert main(["generate", CHAT[0]["content"], "-m", str(smol_gguf), *common, *flags]) == 0
        return json.loads(capfd.readouterr().out)

    def greedy(fused):
        return lk.generate(fused, CHAT, max_tokens=8, temperature=0).tokens

    result = run("-m", str(larger.path), "--weights", "0.7,0.3")
    assert (len(result["models"]), result["method"]) == (2, "logits")
    assert result["tokens"] == greedy(lk.fuse([engine, larger], [0.7, 0.3]))
    negative = [{"role": "user", "content": "Name three rivers in Africa."}]
    guided = run("--negative-prompt", negative[0]["content"], "--guidance", "4")["tokens"]
    assert guided == greedy(lk.fuse([engine, engine], [4, -3], prompts=[None, negative]))
    assert guided != greedy(engine)
