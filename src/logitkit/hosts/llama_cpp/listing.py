"""Tokens as the `logprobs` of a completion list them: their text, its offset, and their rivals."""

import codecs
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from logitkit.hosts.llama_cpp.reports import Report
from logitkit.hosts.llama_cpp.vocabulary import Vocabulary


class Entry(NamedTuple):
    piece: bytes
    text: str
    """The characters that the piece completes."""
    offset: int
    logprob: float | None
    top: dict[str, float] | None


def in_hosts_shape(entries: Sequence[Entry]) -> dict[str, list[Any]]:
    return {
        "tokens": [entry.text for entry in entries],
        "text_offset": [entry.offset for entry in entries],
        "token_logprobs": [entry.logprob for entry in entries],
        "top_logprobs": [entry.top for entry in entries],
    }


class Listing:
    """Makes the entries of one run of tokens, in order."""

    def __init__(self, vocabulary: Vocabulary, offset: int = 0) -> None:
        self._vocabulary = vocabulary
        self._offset = offset
        self._decoder = codecs.getincrementaldecoder("utf-8")("ignore")  # As the host decodes.

    def entry(self, piece: bytes, report: Report | None) -> Entry:
        text, offset = self._decoder.decode(piece), self._offset
        self._offset += len(text)
        if report is None:
            return Entry(piece, text, offset, None, None)
        return Entry(piece, text, offset, report.logprob, self._top(report, text))

    def _top(self, report: Report, text: str) -> dict[str, float]:
        top: dict[str, float] = {}
        for token, logprob in report.top.items():
            if token == report.token:
                top[text] = report.logprob
                continue
            piece = self._vocabulary.token_bytes(token, special=True)
            name = piece.decode(errors="ignore")
            # Tokens that share a name would overwrite each other.
            if name.encode() != piece or name == text or name in top:
                name = "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)
            top.setdefault(name, logprob)
        top[text] = report.logprob
        return top


def placed_in(text: str, entries: Iterable[Entry]) -> Iterator[Entry]:
    """With offsets into the text as it was written: tokenizers add and swallow spaces."""
    offset = 0
    for entry in entries:
        yield entry._replace(offset=offset)
        if text.startswith(entry.text, offset):
            offset += len(entry.text)
        elif (found := text.find(word := entry.text.lstrip(), offset)) >= 0:
            offset = found + len(word)
