"""Stop strings and UTF-8, wherever the tokens split them."""

import pytest
from hypothesis import given, settings, strategies as st

from logitkit.decoding.text import TextStream


def chunks(pieces, stops=()):
    text = TextStream(stops)
    return [text.push(piece, last=i == len(pieces)) for i, piece in enumerate(pieces, 1)]


@pytest.mark.parametrize(
    ("pieces", "stops", "expected"),
    [
        ([b"a<", b"/s", b">b"], ["</s>"], ["a", "", ""]),
        ([b"a<"], ["</s>"], ["a<"]),
        ([b"a<", b"/", b"x", b"y"], ["</s>"], ["a", "", "</x", "y"]),
        ([b"xabcd"], ["cd", "ab"], ["x"]),
        ([b"xabc"], ["abc", "b"], ["xa"]),
        ([b"xab"], ["b", "ab"], ["x"]),
        ([b"aa", b"a", b"b"], ["aab"], ["", "a", ""]),
        ([b"\xe2\x82", b"\xac"], [], ["", "€"]),
        ([b"1\xe2", b"\x82\xac", b"2"], ["€"], ["1", "", ""]),
        ([b"a\xe2\x82"], [], ["a\ufffd"]),
        ([b"\xff", b"a"], [], ["\ufffd", "a"]),
    ],
)
def test_known_cases(pieces, stops, expected):
    assert chunks(pieces, stops) == expected


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    st.lists(st.lists(st.sampled_from(b"ab\xe2\x82\xac"), max_size=4).map(bytes), min_size=1),
    st.lists(st.text("ab€", min_size=1, max_size=3), max_size=3),
)
def test_joined_chunks_are_the_whole_text_up_to_the_first_stop(pieces, stops):
    expected = ""
    for character in b"".join(pieces).decode(errors="replace"):
        expected += character
        if completed := [len(stop) for stop in stops if expected.endswith(stop)]:
            expected = expected[: -max(completed)]
            break
    assert "".join(chunks(pieces, stops)) == expected
