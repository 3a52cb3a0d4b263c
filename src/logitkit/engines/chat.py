"""Chat messages to tokens. Only the template's markers count; the messages stay text."""

import functools
import re
import secrets
import string
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from logitkit.engine import Message
from logitkit.engines.vocabulary import Vocabulary, any_of

Template = Callable[[list[Any]], str]
"""From messages to the prompt for the next turn. It comes with the model, so runs in a sandbox."""


class Escaper:
    """Takes one chat through its template, so that what the messages wrote can be told apart.

    The markers that they spell pass through the template as digits, which no filter alters.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._nonce = f"{secrets.randbits(128):039d}"
        self._escapes: dict[str, str] = {}

    def escape_messages(self, messages: Sequence[Any], render: Template) -> list[Any]:
        """A template that joins or edits messages could assemble a marker from their parts.

        That shows as more markers than it writes with the first character of all markers escaped.
        Only then is this used, since it also hides harmless brackets from the template.
        """
        markers = self._vocabulary.markers
        # A letter would also be escaped in roles, which templates compare.
        starts = {text[0] if text[0] in string.punctuation else text for text in markers}
        whole, strict = (self._escape_all(messages, each) for each in (markers, starts))
        if whole != strict and self._count_markers(render(whole)) - self._count_markers(
            render(strict)
        ):
            return strict
        return whole

    def escape_markers(self, value: Any, name: str) -> Any:
        """A copy of a string, or of lists and dicts of them."""
        return self._escape(value, name, self._vocabulary.markers, ())

    def unescape(self, text: str) -> str:
        originals = list(self._escapes)
        return re.sub(rf"{self._nonce}(\d{{6}})", lambda match: originals[int(match[1])], text)

    def tokenize(self, rendered: str) -> list[int]:
        """The prompt that the template made of the escaped messages, after one BOS."""
        vocabulary, markers = self._vocabulary, self._vocabulary.markers
        if vocabulary.start_text and rendered.lstrip().startswith(vocabulary.start_text):
            rendered = rendered.lstrip()  # Behind white space, the BOS would come twice.
        tokens = vocabulary.tokenize(self.unescape(rendered), special=True)
        # Text, marker, text, ..., text.
        parts = self._find_markers(rendered).split(rendered)
        ids = {token.id for token in markers.values()}
        if [token for token in tokens if token in ids] != [markers[m].id for m in parts[1::2]]:
            tokens = self._tokenize_parts(parts)
        return vocabulary.with_start(tokens)

    def _tokenize_parts(self, parts: list[str]) -> list[int]:
        markers = self._vocabulary.markers
        for i in range(1, len(parts), 2):
            marker = markers[parts[i]]
            parts[i - 1] = parts[i - 1].rstrip(string.whitespace if marker.lstrip else "")
            parts[i + 1] = parts[i + 1].lstrip(string.whitespace if marker.rstrip else "")
        tokens: list[int] = []
        for i, part in enumerate(parts):
            if i % 2:
                tokens.append(markers[part].id)
            else:
                text = self.unescape(part)
                tokens += self._vocabulary.tokenize_message(text, after_marker=i > 0)
        return tokens

    def _escape_all(self, messages: Sequence[Any], texts: Collection[str]) -> list[Any]:
        """The assistant keeps the tags that it wrote: templates find its reasoning by them."""
        tags = self._vocabulary.answer_tags
        return [
            self._escape(
                each, f"message {i}", texts, tags if each.get("role") == "assistant" else ()
            )
            for i, each in enumerate(messages)
        ]

    def _escape(self, value: Any, name: str, texts: Collection[str], kept: Collection[str]) -> Any:
        def escape(each: Any) -> Any:
            return self._escape(each, name, texts, kept)

        def replace(match: re.Match[str]) -> str:
            if match[0] in kept:
                return match[0]
            return self._escapes.setdefault(match[0], f"{self._nonce}{len(self._escapes):06d}")

        if isinstance(value, Mapping):
            return {escape(key): escape(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return list(map(escape, value))
        if not isinstance(value, str):
            return value
        self._vocabulary.check_encodable(value, name)
        return any_of(text for text in (*texts, *kept) if text in value).sub(replace, value)

    def _find_markers(self, rendered: str) -> re.Pattern[str]:
        return any_of(text for text in self._vocabulary.markers if text in rendered)

    def _count_markers(self, rendered: str) -> Counter[str]:
        return Counter(self._find_markers(rendered).findall(rendered))


def tokenize_chat(
    messages: Sequence[Message], template: Template | None, vocabulary: Vocabulary, model: str
) -> list[int]:
    if template is None:
        raise ValueError(
            f"{model} has no chat template: give it a text to continue "
            "(on the command line, with --raw)"
        )
    _check(messages)
    escaper = Escaper(vocabulary)
    render = functools.partial(_render, template)
    return escaper.tokenize(render(escaper.escape_messages(messages, render)))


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
