"""The loop on an engine whose logits are written down: it needs no model."""

import numpy as np
import pytest
from decoding.table_engine import TableEngine

import logitkit as lk


def saying(*pieces, then=(), end_tokens=()):
    return TableEngine(pieces, [*(100 * np.eye(len(pieces))), *then], end_tokens)


@pytest.mark.parametrize("row", [[0, 1, 2, 5], [0, 1, 5, 2]])
def test_every_end_token_ends_and_adds_no_text(row):
    engine = TableEngine([b"a", b"b", b"c", b"d"], [row], end_tokens={2, 3})
    result = lk.generate(engine, [0], temperature=0)
    assert (result.text, result.tokens, result.finish_reason) == ("", [np.argmax(row)], "end")


@pytest.mark.parametrize(
    ("arguments", "chunks", "count", "reason"),
    [
        ({"stop": "</s>"}, ["a"], 3, "stop"),
        ({"stop": ["</s>"], "max_tokens": 3}, ["a"], 3, "stop"),
        ({"stop": "</s>", "max_tokens": 1}, ["a<"], 1, "length"),
        ({"max_tokens": 0}, [], 0, "length"),
        ({}, ["a<", "/s", *[">b"] * 9], 11, "context"),
        ({"max_tokens": 11}, ["a<", "/s", *[">b"] * 9], 11, "length"),
    ],
)
def test_ways_to_finish(arguments, chunks, count, reason):
    stream = lk.stream(saying(b"a<", b"/s", b">b"), [0], **arguments)
    assert list(stream) == chunks
    assert list(stream) == []
    result = stream.generation
    assert (result.text, len(result.tokens)) == ("".join(chunks), count)
    assert result.finish_reason == reason


def test_end_token_releases_held_text():
    engine = saying(b"\xe2\x82", b"\xac<", b"END", end_tokens={2})
    assert list(lk.stream(engine, [0], stop="<s>")) == ["€", "<"]


@pytest.mark.parametrize(
    ("failure", "error", "reason"),
    [
        (KeyboardInterrupt(), KeyboardInterrupt, "interrupted"),
        (OSError(), OSError, "error"),
        ([np.nan, 0], lk.LogitsError, "error"),
    ],
)
def test_an_exception_carries_the_text_so_far(failure, error, reason):
    with pytest.raises(error) as caught:
        lk.generate(saying(b"a", b"b<", then=[failure]), [0], stop="<s>")
    result = caught.value.generation
    assert (result.text, result.tokens, result.finish_reason) == ("ab<", [0, 1], reason)


def test_a_stream_can_be_left_and_taken_up_again():
    stream = lk.stream(saying(b"a", b"b"), [0], max_tokens=3)
    assert next(stream) == "a"
    early = stream.generation
    assert list(stream) == ["b", "b"]
    assert (early.text, early.tokens, early.finish_reason) == ("a", [0], "interrupted")


def test_sequences_decoded_together_equal_those_decoded_alone():
    engine = TableEngine([b"a", b"b", b"c", b""], [[0, 0, 0, -0.5]], end_tokens={3})
    texts = [each.text for each in lk.generate(engine, [0, 1], n=4, seed=5)]
    assert texts == [lk.generate(engine, [0, 1], seed=5, sequence=i).text for i in range(4)]
    assert len(set(map(len, texts))) > 1


@pytest.mark.parametrize(
    ("prompt", "arguments", "error", "message"),
    [
        ([], {}, ValueError, "empty"),
        ("", {}, ValueError, "empty"),
        ([0] * 12, {}, ValueError, "12 tokens.*no room"),
        ([2], {}, ValueError, "token id must be from 0 to 1, got 2"),
        ([[0]], {}, TypeError, "token id"),
        (["hi"], {}, TypeError, "token id"),
        (b"hi", {}, TypeError, "prompt"),
        (None, {}, TypeError, "prompt"),
        ({"role": "user", "content": "hi"}, {}, TypeError, "list of messages"),
        ([0], {"max_tokens": -1}, ValueError, "max_tokens"),
        ([0], {"max_tokens": 1.5}, TypeError, "max_tokens"),
        ([0], {"stop": ""}, ValueError, "stop"),
        ([0], {"stop": [2]}, TypeError, "stop"),
        ([0], {"stop": 2}, TypeError, "stop"),
        ([0], {"temperature": -1}, ValueError, "temperature"),
        ([0], {"temprature": 1}, TypeError, "temprature"),
    ],
)
def test_stream_checks_its_arguments_at_once(prompt, arguments, error, message):
    with pytest.raises(error, match=message):
        lk.stream(saying(b"a", b"b"), prompt, **arguments)


def test_a_model_name_is_no_engine():
    with pytest.raises(TypeError, match=r"logitkit\.load"):
        lk.generate("model.gguf", "hi")


@pytest.mark.parametrize("draft", [None, "lookup"])
def test_explanations_follow_the_tokens_and_change_none(draft):
    engine = TableEngine([b"a", b"b", b"c"], [[1, 0.5, 0]], ())
    options = {"n": 2, "seed": 1, "max_tokens": 9, "frequency_penalty": 0.2, "draft": draft}
    results = lk.generate(engine, [0, 1, 0], explain=2, **options)
    assert results == lk.generate(engine, [0, 1, 0], **options)
    for result in results:
        assert [each.picked.token for each in result.explanations] == result.tokens
        assert "".join(each.picked.text for each in result.explanations) == result.text
    with pytest.raises(ValueError, match="explain cannot be used with processors"):
        lk.generate(engine, [0], explain=2, processors=[print])
    with pytest.raises(ValueError, match="the ratio rule takes no explain"):
        lk.generate(engine, [0], explain=2, draft="lookup", draft_rule="ratio")
