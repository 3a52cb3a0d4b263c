"""How `logitkit score` prints: a table for people, or JSON Lines."""

import math
import re
from bisect import bisect
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from logitkit.cli.terminal import printable, to_json, write
from logitkit.decoding.scoring import Score
from logitkit.decoding.text import TextStream
from logitkit.engine import Tokenizer

Figures = Mapping[str, Any]

# A figure's heading, width and format.
_COLUMNS = {
    "token_count": ("tokens", 7, "d"),
    "logprob": ("logprob", 11, ".3f"),
    "perplexity": ("perplexity", 10, ".4f"),
    "perplexity_error": ("+/-", 8, ".4f"),
    "bits_per_byte": ("bits/byte", 9, ".4f"),
    "top1_accuracy": ("top-1", 6, ".1%"),
    "reference_perplexity": ("reference", 10, ".4f"),
    "mean_kl": ("KL", 9, ".6f"),
    "mean_kl_error": ("+/-", 9, ".6f"),
    "top1_agreement": ("agreement", 9, ".2%"),
}
_TOKEN_COLUMNS = {
    "position": ("position", 8, "d"),
    "nll": ("nll", 8, ".4f"),
    "rank": ("rank", 6, "d"),
    "reference_nll": ("reference", 9, ".4f"),
    "kl": ("KL", 9, ".6f"),
}
_TOKEN_WIDTH = 18

# Black on yellow to red, from these numbers of bits on.
_SURPRISES = (2, 5, 9, 14)
_COLORS = ("", *(f"\x1b[38;5;16;48;5;{shade}m" for shade in (229, 221, 215, 203)))
_RESET = "\x1b[0m"


def write_json(figures: Figures, tokens: Iterable[Figures] | None) -> None:
    """One line. The tokens are written one by one, since as objects they would be large."""
    if tokens is None:
        write(to_json(figures) + "\n")
        return
    write(to_json(figures).removesuffix("}") + ', "tokens": [')
    for index, token in enumerate(tokens):
        write((", " if index else "") + to_json(token))
    write("]}\n")


def write_row(figures: Figures, name: str, *, heading: bool) -> None:
    if heading:
        write(f"{_headings(_COLUMNS, figures)}  text\n")
    write(f"{_cells(_COLUMNS, figures)}  {printable(name)}\n")


def write_tokens(tokens: Iterable[Figures]) -> None:
    for index, token in enumerate(tokens):
        if not index:
            best = "top" if token["top"] else "greedy"
            write(f"{_headings(_TOKEN_COLUMNS, token)}  {'token':{_TOKEN_WIDTH}}  {best}\n")
        top = "  ".join(f"{_quote(each)} {math.exp(each['logprob']):.1%}" for each in token["top"])
        best = top or _quote(token["greedy"])
        write(f"{_cells(_TOKEN_COLUMNS, token)}  {_quote(token):{_TOKEN_WIDTH}}  {best}\n")
    write("\n")


def _quote(token: Figures) -> str:
    return f'"{printable(token["text"])}"'


def _headings(columns: Mapping[str, tuple[str, int, str]], figures: Figures) -> str:
    return "  ".join(
        heading.rjust(width) for name, (heading, width, _) in columns.items() if name in figures
    )


def _cells(columns: Mapping[str, tuple[str, int, str]], figures: Figures) -> str:
    def cell(value: float, width: int, form: str) -> str:
        text = "-" if math.isnan(value) else format(value, form)
        return (f"{value:.2e}" if len(text) > width and form != "d" else text).rjust(width)

    return "  ".join(
        cell(figures[name], width, form)
        for name, (_, width, form) in columns.items()
        if name in figures
    )


def write_colored(score: Score, tokenizer: Tokenizer, length: float = math.inf) -> None:
    """At most `length` characters of the text."""
    text = ""
    for text, bits in _surprises(score, tokenizer):
        if length <= 0:
            break
        text, length = text[: int(min(length, len(text)))], length - len(text)
        color = _COLORS[bisect(_SURPRISES, bits)]
        shown = printable(text, keep="\n\t")
        if color:
            # A line break has no cell to colour, so a space stands for it.
            shown = re.sub(".+", rf"{color}\g<0>{_RESET}", shown.replace("\n", " \n"))
        write(shown)
    write("\n" if text.endswith("\n") else "\n\n")


def _surprises(score: Score, tokenizer: Tokenizer) -> Iterator[tuple[str, float]]:
    """The text up to the last scored token. Tokens that share a character add up their bits."""
    bits = np.zeros(score.positions[-1] + 1)
    bits[score.positions] = score.nll / math.log(2)
    stream, held = TextStream(), 0.0
    for position, token in enumerate(score.text_tokens[: len(bits)]):
        held += bits[position]
        if text := stream.push(tokenizer.token_bytes(token), last=position == len(bits) - 1):
            yield text, held
            held = 0.0
