"""Chat messages to tokens. Only the template's control tokens count; the messages stay text."""

import re
import secrets
import string
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

from logitkit.engine import Message

Template = Callable[[list[Any]], str]
"""From messages to the prompt for the next turn. It comes with the model, so runs in a sandbox."""


class Vocabulary(Protocol):
    def tokenize(self, text: str, *, special: bool = False) -> list[int]:
        """With nothing added before the text."""

    def tokenize_after_control(self, text: str) -> list[int]:
        """The tokens of a plain text where it follows a control token."""

    def controls_in(self, text: str) -> dict[str, int]:
        """The control tokens that the text spells."""

    def swallows_space(self, token: int) -> tuple[bool, bool]:
        """Whether a control token takes in the white space on its left, and on its right."""


def tokenize_chat(
    messages: Sequence[Message], template: Template | None, vocabulary: Vocabulary, model: str
) -> list[int]:
    if template is None:
        raise ValueError(
            f"{model} has no chat template: give it a text to continue "
            "(on the command line, with --raw)"
        )
    _check(messages)
    # Control tokens in messages pass through the template as digits, which no filter alters.
    disguises = {
        spelling: f"{secrets.randbits(128):039d}"
        for message in messages
        for value in message.values()
        for spelling in vocabulary.controls_in(value)
    }
    text = _render(
        template,
        [{key: _replace(value, disguises) for key, value in each.items()} for each in messages],
    )
    if not disguises:
        return vocabulary.tokenize(text, special=True)

    originals = {disguise: spelling for spelling, disguise in disguises.items()}
    controls = vocabulary.controls_in(text)
    parts = _any_of(controls).split(text)  # Text, control token, text, ..., text.
    for i in range(1, len(parts), 2):
        left, right = vocabulary.swallows_space(controls[parts[i]])
        parts[i - 1] = parts[i - 1].rstrip(string.whitespace if left else "")
        parts[i + 1] = parts[i + 1].lstrip(string.whitespace if right else "")
    tokens: list[int] = []
    for i, part in enumerate(parts):
        tokenize = vocabulary.tokenize_after_control if i else vocabulary.tokenize
        tokens += [controls[part]] if i % 2 else tokenize(_replace(part, originals))
    return tokens


def _render(template: Template, messages: list[Any]) -> str:
    try:
        return template(messages)
    except Exception as error:  # A template is a program, and may raise anything.
        raise ValueError(f"the model's chat template failed: {error}") from error


def _check(messages: Sequence[Message]) -> None:
    if not isinstance(messages, Sequence) or isinstance(messages, str):
        raise TypeError(f"messages must be a list, got {type(messages).__name__}")
    if not messages:
        raise ValueError("there are no messages to answer")
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or not {"role", "content"} <= message.keys():
            raise TypeError(f"message {index} must be a dict with a 'role' and a 'content'")
        for key, value in message.items():
            if not isinstance(value, str):
                raise TypeError(
                    f"{key!r} of message {index} must be a str, got {type(value).__name__}"
                )


def _any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest spelling, and nothing if there are none."""
    choices = "|".join(map(re.escape, sorted(spellings, key=len, reverse=True)))
    return re.compile(f"({choices or '(?!)'})")


def _replace(text: str, replacements: Mapping[str, str]) -> str:
    return _any_of(replacements).sub(lambda match: replacements[match[0]], text)
