"""Tokens as the `logprobs` of a completion list them: their text, its offset, and their rivals."""

import codecs
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from logitkit.engine import Tokenizer


class Report(NamedTuple):
    token: int
    logprob: float
    top: dict[int, float]
    """The likeliest tokens at its place, best first."""


def make_report(token: int, logprob: float, ids: Sequence[int], values: Sequence[float]) -> Report:
    """From the kernels' list of the best tokens, which is padded with -1."""
    return Report(token, logprob, {i: v for i, v in zip(ids, values, strict=True) if i >= 0})


class WithBytes(int):
    """A chat's count of logprobs. It asks for each token's text as a `TokenText`."""


class TokenText(str):
    """Carries a token's bytes through a chat handler, which passes on only its text."""

    piece: bytes


class TokenLogprobs(NamedTuple):
    piece: bytes
    text: str
    """The characters that the piece completes."""
    is_open: bool
    """Whether it leaves a character half written."""
    offset: int
    report: Report | None
    top_pieces: dict[int, bytes]


def as_logprobs(entries: Sequence[TokenLogprobs], with_bytes: bool) -> dict[str, list[Any]]:
    def named(text: str, piece: bytes) -> str:
        if with_bytes:
            text = TokenText(text)
            text.piece = piece
        return text

    def top_logprobs(entry: TokenLogprobs, report: Report) -> dict[str, float]:
        top: dict[str, float] = {}
        for token, logprob in (report.top | {report.token: report.logprob}).items():
            piece, name = entry.piece, entry.text
            if token != report.token:
                name = (piece := entry.top_pieces[token]).decode(errors="ignore")
                # Tokens that share a name would overwrite each other.
                if name.encode() != piece or name == entry.text or name in top:
                    name = "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)
            top.setdefault(named(name, piece), logprob)
        return top

    return {
        "tokens": [named(entry.text, entry.piece) for entry in entries],
        "text_offset": [entry.offset for entry in entries],
        "token_logprobs": [entry.report and entry.report.logprob for entry in entries],
        "top_logprobs": [entry.report and top_logprobs(entry, entry.report) for entry in entries],
    }


class LogprobsBuilder:
    """Makes the entries of one run of tokens, in order. It decodes as `TextStream` does."""

    def __init__(self, vocabulary: Tokenizer, offset: int = 0) -> None:
        self._vocabulary = vocabulary
        self._offset = offset
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def entry(
        self, piece: bytes, report: Report | None, *, strip_space: bool = False
    ) -> TokenLogprobs:
        text = self._decoder.decode(piece.removeprefix(b" ") if strip_space else piece)
        offset, self._offset = self._offset, self._offset + len(text)
        top = report.top if report else ()
        pieces = {token: self._vocabulary.token_bytes(token, special=True) for token in top}
        return TokenLogprobs(piece, text, bool(self._decoder.getstate()[0]), offset, report, pieces)

    def finish(self, last: TokenLogprobs) -> TokenLogprobs:
        """The last entry, with U+FFFD for a character that it left half written."""
        return last._replace(text=last.text + self._decoder.decode(b"", True), is_open=False)


def placed_in(text: str, entries: Iterable[TokenLogprobs]) -> Iterator[TokenLogprobs]:
    """With offsets into the text as it was written: tokenizers add and swallow spaces."""
    offset = 0
    for entry in entries:
        yield entry._replace(offset=offset)
        if text.startswith(entry.text, offset):
            offset += len(entry.text)
        elif (found := text.find(word := entry.text.lstrip(), offset)) >= 0:
            offset = found + len(word)
