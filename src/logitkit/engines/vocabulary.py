"""What the tokenizers of all engines share: text stays text, and none of it is dropped."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from itertools import pairwise
from typing import NamedTuple

from logitkit.engine import UnencodableError
from logitkit.token_text import tokenize_mid_text

# Templates also build markers from parts, as in `'<|' + role + '|>'`.
_MARKER_NAME = re.compile(r"^<[|\uff5c].*>$|(?i:system|user|assistant|developer|turn)|INST|SYS")
_ANSWER_TAG_NAME = re.compile(r"think|thought|reason|tool.?call|arg_", re.IGNORECASE)
_SPLIT_AT = re.compile(r"""split\(\s*['"](.+?)['"]\s*[,)]""")


class AddedToken(NamedTuple):
    """A token that the tokenizer matches as a whole, before it splits the rest of a text."""

    id: int
    special: bool
    lstrip: bool
    rstrip: bool


class Vocabulary(ABC):
    """A model's tokenizer.

    Attributes:
        start_text: How the BOS is written, if the model wants one.
        markers: The added tokens that structure a chat, by their text. Many vocabularies do not
            flag all of them as special, and their tokenizers match those in any text.
        answer_tags: The markers that a model writes within its turn, such as `<think>`.
    """

    vocab_size: int
    end_tokens: frozenset[int] = frozenset()

    def __init__(self, added: Mapping[str, AddedToken], start: list[int], template: str) -> None:
        self._added, self._start = added, start
        self.start_text = "".join(text for text, token in added.items() if [token.id] == start[:1])
        self.markers = {
            text: token
            for text, token in added.items()
            if token.special or (_may_be_marker(text) and _is_marker(text, template))
        }
        split_at = set(_SPLIT_AT.findall(template))
        visible = {text for text, token in self.markers.items() if not token.special}
        self.answer_tags = {
            text for text in visible if text in split_at or _ANSWER_TAG_NAME.search(text)
        }
        self._turn_markers = visible - self.answer_tags
        self._encodable: set[str] = set()

    def tokenize(self, text: str, *, start: bool = False, special: bool = False) -> list[int]:
        if not isinstance(text, str):
            raise TypeError(f"text must be a str, got {type(text).__name__}")
        self.check_encodable(text, "the text", special=special)
        first, *rest = [text] if special else _split_within(text, self._turn_markers)
        tokens = self._encode(first, special=special) + self._encode_pieces(rest)
        return self.with_start(tokens) if start else tokens

    def tokenize_message(self, text: str, *, after_marker: bool) -> list[int]:
        """The tokens of a chat's text between two markers. None of them is a marker."""
        first, *rest = _split_within(text, self._turn_markers | self.answer_tags)
        tokens = self._encode_after_marker(first) if after_marker else self.tokenize(first)
        return tokens + self._encode_pieces(rest)

    def with_start(self, tokens: list[int]) -> list[int]:
        """The tokens after exactly one BOS, if the model wants one."""
        return tokens if tokens[: len(self._start)] == self._start else self._start + tokens

    def check_encodable(self, text: str, name: str, *, special: bool = False) -> None:
        """Tokenizers drop a character that they have no tokens for, or write an unknown token."""
        if not (new := set(text) - self._encodable):
            return
        text.encode()  # This names a lone surrogate.
        missing = self._find_unencodable(new)
        self._encodable |= new - missing
        if not missing:
            return
        whole = [each for each, token in self._added.items() if special or not token.special]
        for match in any_of([*missing, *(each for each in whole if each in text)]).finditer(text):
            if match[0] not in whole:
                line = text.count("\n", 0, match.start()) + 1
                raise UnencodableError(
                    f"{name} has U+{ord(match[0]):04X} at index {match.start()} (line {line}), "
                    "and the model's vocabulary has no tokens for that character: remove it"
                )

    @abstractmethod
    def token_bytes(self, token: int, *, special: bool = False) -> bytes: ...

    @abstractmethod
    def _encode(self, text: str, *, special: bool) -> list[int]:
        """The library's own tokens, with nothing added before or after them."""

    def _encode_after_marker(self, text: str) -> list[int]:
        return self._encode(text, special=False)

    def _encode_pieces(self, pieces: Iterable[str]) -> list[int]:
        return [
            token for piece in pieces for token in tokenize_mid_text(self, piece, special=False)
        ]

    def _find_unencodable(self, characters: set[str]) -> set[str]:
        """A normaliser may respell a character. Only one that leaves no whole trace is lost."""

        def round_trip(text: str) -> bytes:
            return b"".join(map(self.token_bytes, self._encode(f"a{text}a", special=False)))

        def is_lost(character: str) -> bool:
            data = round_trip(character)
            return data == nothing or data.decode(errors="ignore").encode() != data

        if (together := "".join(sorted(characters))).encode() in round_trip(together):
            return set()
        nothing = round_trip("")
        return set(filter(is_lost, characters))


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of these texts, and nothing if there are none."""
    choices = "|".join(map(re.escape, sorted(texts, key=len, reverse=True)))
    return re.compile(f"({choices or '(?!)'})")


def _may_be_marker(text: str) -> bool:
    """Vocabularies also add words, and runs of white space."""
    bare = text.replace("▁", " ").strip()
    return len(bare) > 1 and not bare.isalnum()


def _is_marker(text: str, template: str) -> bool:
    return text in template or bool(_MARKER_NAME.search(text))


def _split_within(text: str, markers: Collection[str]) -> list[str]:
    """The text in pieces, none of which holds one of these markers whole."""
    if not (found := [marker for marker in markers if marker in text]):
        return [text]
    cuts = [match.start() + 1 for match in re.finditer(f"(?={any_of(found).pattern})", text)]
    return [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]
