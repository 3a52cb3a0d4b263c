"""Chat messages to tokens. Only the template's markers count; the messages stay text."""

import re
import secrets
import string
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from logitkit.engine import Message
from logitkit.engines.vocabulary import Vocabulary, any_of

Template = Callable[[list[Any]], str]
"""From messages to the prompt for the next turn. It comes with the model, so runs in a sandbox."""


class Escaper:
    """Takes one chat through its template, so that what the messages wrote can be told apart.

    The first character of each marker passes through the template as digits, which no filter
    alters. So a template that joins or edits messages cannot assemble a marker either.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        # A letter would also be escaped in roles, which templates compare.
        starts = {text[0] if text[0] in string.punctuation else text for text in vocabulary.markers}
        self._starts = any_of(starts)
        self._starts_or_tags = any_of(starts | vocabulary.answer_tags)
        self._nonce = f"{secrets.randbits(128):039d}"
        self._escapes: dict[str, str] = {}
        self.found_marker: str | None = None
        """A marker that was spelled in what has been escaped."""

    def escape_messages(self, messages: Sequence[Any]) -> list[Any]:
        """The assistant keeps the tags that it wrote: templates find its reasoning by them."""
        return [
            self.escape(each, f"message {index}", keep_tags=each.get("role") == "assistant")
            for index, each in enumerate(messages)
        ]

    def escape(self, value: Any, name: str, *, keep_tags: bool = False) -> Any:
        """A copy of a string, or of lists and dicts of them."""
        if isinstance(value, Mapping):
            return {
                self.escape(key, name): self.escape(each, name, keep_tags=keep_tags)
                for key, each in value.items()
            }
        if isinstance(value, list | tuple):
            return [self.escape(each, name, keep_tags=keep_tags) for each in value]
        if not isinstance(value, str):
            return value
        self._vocabulary.check_encodable(value, name)
        kept = self._vocabulary.answer_tags if keep_tags else set()
        pattern = self._starts_or_tags if keep_tags else self._starts
        escaped = pattern.sub(lambda m: m[0] if m[0] in kept else self._escape_of(m[0]), value)
        if escaped != value and self.found_marker is None:
            spelled = (text for text in self._vocabulary.markers.keys() - kept if text in value)
            self.found_marker = next(spelled, None)
        return escaped

    def tokenize(self, rendered: str) -> list[int]:
        """The prompt that the template made of the escaped messages, after one BOS."""
        vocabulary, markers = self._vocabulary, self._vocabulary.markers
        if vocabulary.start_text and rendered.lstrip().startswith(vocabulary.start_text):
            rendered = rendered.lstrip()  # Behind white space, the BOS would come twice.
        tokens = vocabulary.tokenize(self._unescape(rendered), special=True)
        # Text, marker, text, ..., text.
        parts = any_of(text for text in markers if text in rendered).split(rendered)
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
                text = self._unescape(part)
                tokens += self._vocabulary.tokenize_message(text, after_marker=i > 0)
        return tokens

    def _escape_of(self, text: str) -> str:
        return self._escapes.setdefault(text, f"{self._nonce}{len(self._escapes):06d}")

    def _unescape(self, text: str) -> str:
        originals = list(self._escapes)
        return re.sub(rf"{self._nonce}(\d{{6}})", lambda match: originals[int(match[1])], text)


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
    return escaper.tokenize(_render(template, escaper.escape_messages(messages)))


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
