"""Beam search and many samples, on engines small enough to search by brute force."""

import itertools
import json
from collections import Counter

import numpy as np
import pytest
from decoding.hash_engine import PIECES, NamedEngine
from decoding.table_engine import TableEngine

import logitkit as lk
from logitkit import reference
from logitkit.cli import main

PROMPT = [0, 1]


def logprobs_after(engine, tokens):
    return reference.log_softmax(engine.row([*PROMPT, *tokens]))


def token_logprobs(engine, tokens):
    return [logprobs_after(engine, tokens[:place])[token] for place, token in enumerate(tokens)]


@pytest.mark.parametrize(
    ("options", "divisor"),
    [
        ({}, lambda length: length),
        ({"length_penalty": 0}, lambda length: 1),
        ({"length_penalty": -0.5}, lambda length: length**-0.5),
        ({"length_penalty": 2.5}, lambda length: length**2.5),
        ({"length_form": "gnmt"}, lambda length: ((5 + length) / 6) ** 0.6),
    ],
)
@pytest.mark.parametrize("name", "abc")
def test_a_wide_beam_finds_the_optimum(name, options, divisor):
    engine = NamedEngine(name, PIECES[:4], end_tokens={3})
    texts = [[*body, 3] for n in range(4) for body in itertools.product(range(3), repeat=n)]
    texts += map(list, itertools.product(range(3), repeat=4))
    ranked = sorted((-sum(token_logprobs(engine, t)) / divisor(len(t)), t) for t in texts)[:10]
    found = lk.beam_search(engine, PROMPT, 128, max_tokens=4, results=10, **options)
    assert [each.tokens for each in found] == [tokens for _, tokens in ranked]
    assert [-each.score for each in found] == pytest.approx([s for s, _ in ranked], abs=1e-5)
    for each in found:
        assert each.token_logprobs == pytest.approx(token_logprobs(engine, each.tokens), abs=1e-5)
        assert each.logprob == pytest.approx(sum(each.token_logprobs))
        assert each.finish_reason == ("end" if each.tokens[-1] == 3 else "length")
        assert each.text == "".join("abc"[token] for token in each.tokens if token != 3)
        assert each.logits_history is None


def test_one_beam_is_greedy():
    (found,) = lk.beam_search(NamedEngine("a"), PROMPT, 1, max_tokens=12)
    assert (
        found.tokens == lk.generate(NamedEngine("a"), PROMPT, max_tokens=12, temperature=0).tokens
    )


def test_nothing_is_evaluated_twice():
    engine = NamedEngine("a")
    lk.beam_search(engine, list(range(8)), 5, max_tokens=10)
    assert (engine.calls, engine.fed) == (10, 8 + 9 * 5)


def test_the_prompt_is_no_part_of_the_length():
    """Six tokens that sum to -3 beat two that sum to -2."""

    def row(**logprobs):
        rest = np.log((1 - np.exp(list(logprobs.values())).sum()) / (40 - len(logprobs)))
        return [logprobs.get(name, rest) for name in ["end", "go", *[""] * 38]]

    table = [row(go=-0.5)] * 100 + [row(end=-1.5, go=-0.5), *[row(go=-0.5)] * 3, row(end=-0.5)]
    engine = TableEngine([b"x"] * 40, table, end_tokens={0})
    engine.context_length = 120
    found = lk.beam_search(engine, [1] * 100, 2, max_tokens=6, early_stopping="never")
    assert [(len(each.tokens), round(each.logprob, 4)) for each in found] == [(6, -3), (2, -2)]


@pytest.mark.parametrize(("beams", "groups"), [(4, None), (6, 3), (6, 2)])
@pytest.mark.parametrize("penalty", [0.4, 3.0])
def test_diversity(beams, groups, penalty):
    engine, count = NamedEngine("a"), groups or beams
    live = [[(0.0, [])]] * count
    for _ in range(6):
        taken = Counter()
        for group in range(count):
            options = [
                (total + logprob, [*tokens, token])
                for total, tokens in live[group]
                for token, logprob in enumerate(logprobs_after(engine, tokens))
            ]
            options.sort(key=lambda each: penalty * taken[each[1][-1]] - each[0])
            live[group] = options[: beams // count]
            taken.update(tokens[-1] for _, tokens in live[group])
    wanted = dict.fromkeys(tuple(tokens) for _, tokens in sorted(itertools.chain(*live))[::-1])
    found = lk.beam_search(
        engine, PROMPT, beams, max_tokens=6, diversity_penalty=penalty, groups=groups
    )
    assert [tuple(each.tokens) for each in found] == list(wanted)


def test_stop_strings_and_min_tokens():
    engine = NamedEngine("a", end_tokens={7})
    found = lk.beam_search(
        engine, PROMPT, 6, max_tokens=30, stop=["ab", "c", "d", "e"], min_tokens=4
    )
    assert len(found) == 6
    assert "stop" in {each.finish_reason for each in found}
    for each in found:
        whole = "".join("abcdefg"[token] for token in each.tokens if token != 7)
        assert not any(stop in each.text for stop in ["ab", "c", "d", "e"])
        assert whole.removeprefix(each.text) in (
            ["ab", "c", "d", "e"] if each.finish_reason == "stop" else [""]
        )
        assert each.finish_reason != "end" or len(each.tokens) > 4


def test_a_stop_string_inside_a_split_character():
    engine = TableEngine([b"\xe2\x82", b"\xac", b"x"], [[9, 0, 0], [0, 9, 8], [0, 0, 9]])
    found = lk.beam_search(engine, [2], 2, max_tokens=3, stop="€", length_penalty=0)
    assert [(each.text, each.finish_reason) for each in found] == [
        ("", "stop"),
        ("\ufffdxx", "length"),
    ]


def test_history_follows_each_hypothesis():
    engine = NamedEngine("a", end_tokens={7})
    for each in lk.beam_search(engine, PROMPT, 4, max_tokens=7, history=True, repetition_penalty=2):
        rows = [engine.row([*PROMPT, *each.tokens[:n]]) for n in range(len(each.tokens))]
        np.testing.assert_array_equal(each.logits_history, rows)
        np.testing.assert_allclose(each.logprobs_history, reference.log_softmax(rows), atol=1e-5)


def test_a_fusion():
    a, b = NamedEngine("a"), NamedEngine("b")
    mean = NamedEngine("mean")
    mean.row = lambda history: (a.row(history) + b.row(history)) / 2
    fused, plain = (
        lk.beam_search(each, PROMPT, 3, max_tokens=8) for each in (lk.fuse([a, b]), mean)
    )
    assert [each.tokens for each in fused] == [each.tokens for each in plain]


def test_fewer_candidates_than_beams():
    engine = NamedEngine("a")
    assert len(lk.beam_search(engine, PROMPT, 9, max_tokens=2, mask=np.arange(8) < 2)) == 4
    for banning_all in ({"no_repeat_ngram_size": 1}, {"mask": np.zeros(8, bool)}):
        with pytest.raises(lk.LogitsError, match="no token is left"):
            lk.beam_search(engine, PROMPT, 2, **banning_all)
    assert [each.tokens for each in lk.beam_search(engine, PROMPT, max_tokens=0)] == [[]]
    assert {each.finish_reason for each in lk.beam_search(engine, [0] * 60)} == {"context"}


def test_an_error_carries_the_best_so_far():
    with pytest.raises(OSError, match="out of order") as raised:
        lk.beam_search(NamedEngine("a", fails_at=5), PROMPT, 3)
    wanted = lk.beam_search(NamedEngine("a"), PROMPT, 3, max_tokens=3)
    assert [each.tokens for each in raised.value.hypotheses] == [each.tokens for each in wanted]
    assert raised.value.hypotheses[0].finish_reason == "interrupted"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"beams": 0}, "beams must be at least 1"),
        ({"beams": 129}, "at most 128 sequences"),
        ({"results": 5}, "results must be from 1 to 4"),
        ({"length_penalty": float("nan")}, "length_penalty must be finite"),
        ({"length_form": "wu"}, "length_form must be"),
        ({"early_stopping": 1}, "early_stopping must be"),
        ({"diversity_penalty": 1, "groups": 3}, "groups must divide"),
        ({"groups": 2}, "only together"),
        ({"seed": 1}, "seed is no setting of beam search"),
        ({"mirostat": 2}, "mirostat is no setting of beam search"),
        ({"temperature": 0}, "temperature must be above 0"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        lk.beam_search(NamedEngine("a"), PROMPT, **options)


def test_a_width_that_the_cache_cannot_hold(smol_gguf):
    engine = lk.load(smol_gguf, n_ctx=256, max_sequences=64)
    with pytest.raises(ValueError, match="larger n_ctx") as raised:
        lk.beam_search(engine, [5] * 200, 64, max_tokens=20)
    assert len(raised.value.hypotheses) == 64
    assert len(lk.beam_search(engine, "Hi", 2, max_tokens=2)) == 2


def test_samples_are_those_of_their_sequences():
    engine, options = NamedEngine("a", end_tokens={7}), {"max_tokens": 20, "frequency_penalty": 0.5}
    samples = lk.generate(engine, PROMPT, n=8, **options)
    lengths = [len(each.tokens) for each in samples]
    assert (engine.calls, engine.fed) == (max(lengths), 2 + sum(lengths) - 8)
    alone = [
        lk.generate(engine, PROMPT, seed=samples[0].seed, sequence=i, **options) for i in range(8)
    ]
    assert samples == alone
    assert len({each.text for each in samples}) > 1


def test_failing_samples_are_all_kept():
    with pytest.raises(OSError, match="out of order") as raised:
        lk.generate(NamedEngine("a", fails_at=5), PROMPT, n=3)
    assert [(len(each.tokens), each.finish_reason) for each in raised.value.generation] == [
        (3, "error")
    ] * 3


def test_command_line(engine, smol_gguf, capfd):
    def run(flags):
        status = main(
            [
                "generate",
                "The sea is",
                "--raw",
                "--max-tokens",
                "5",
                "-m",
                str(smol_gguf),
                *flags.split(),
            ]
        )
        return status, *capfd.readouterr()

    found = lk.beam_search(engine, "The sea is", 3, max_tokens=5, length_form="gnmt")
    assert run("--beams 3 --length-form gnmt")[:2] == (0, found[0].text + "\n")
    lines = run("--beams 20 --results 20 --json --diversity-penalty 9")[1].splitlines()
    assert len({json.loads(line)["tokens"][0] for line in lines}) > 10
    assert run("--samples 3 --seed 1")[1].count("---\n") == 2
    for flags, message in ("--results 2", "needs --beams"), ("--beams 2 --seed 1", "seed is no"):
        status, out, err = run(flags)
        assert (status, out, message in err) == (1, "", True)
