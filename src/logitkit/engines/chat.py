"""Chat messages to tokens. Only the template's markers count; the messages stay text."""

import re
import secrets
import string
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Protocol

from logitkit.checks import check_bool
from logitkit.engine import Message, Tool, UnusedToolsError, check_tools
from logitkit.engines.messages import normalize_messages
from logitkit.engines.vocabulary import Vocabulary, any_of

# logitkit or the library gives these to every template.
_RESERVED = {"messages", "tools", "add_generation_prompt", "bos_token", "eos_token"}


class Template(Protocol):
    """A model's chat template. It comes with the model, so it runs in a sandbox."""

    def source(self, tools: list[Any] | None) -> str:
        """Its Jinja text. Some models have another for chats with tools."""

    def render(self, messages: list[Any], add_generation_prompt: bool, **variables: Any) -> str: ...


class Escaper:
    """Takes one chat through its template, so that what the messages wrote can be told apart.

    The markers that they spell pass through the template as digits, which no filter alters.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._nonce = _nonce()
        self._escapes: dict[str, str] = {}

    def escape_messages(
        self, messages: Sequence[Any], render: Callable[[list[Any]], str]
    ) -> list[Any]:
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
    messages: Sequence[Message],
    template: Template | None,
    vocabulary: Vocabulary,
    model: str,
    *,
    tools: Sequence[Tool] | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    continue_final_message: bool = False,
) -> list[int]:
    if template is None:
        raise ValueError(
            f"{model} has no chat template: give it a text to continue "
            "(on the command line, with --raw)"
        )
    check_bool("continue_final_message", continue_final_message)
    listed = check_tools(() if tools is None else tools) or None
    source = template.source(listed)
    chat = normalize_messages(messages, source)
    variables = _template_variables(chat_template_kwargs, listed, source, model)
    escaper = Escaper(vocabulary)
    variables = {name: escaper.escape_markers(value, name) for name, value in variables.items()}

    def render(messages: list[Any]) -> str:
        try:
            return template.render(messages, not continue_final_message, **variables)
        except Exception as error:  # A template is a program, and may raise anything.
            raise ValueError(f"the model's chat template failed: {error}") from error

    escaped = escaper.escape_messages(chat, render)
    _check_tool_results(escaped, render, model)
    if not continue_final_message:
        return escaper.tokenize(render(escaped))
    if chat[-1]["role"] != "assistant" or chat[-1].get("tool_calls"):
        raise ValueError("continue_final_message needs an assistant's text as the last message")
    escaped[-1]["content"] += (cut := _nonce())
    prompt, found, _ = render(escaped).partition(cut)
    if not found:
        raise ValueError(f"the chat template of {model} drops the message that is to be continued")
    return escaper.tokenize(prompt)


def _template_variables(
    given: Mapping[str, Any] | None, tools: list[Any] | None, source: str, model: str
) -> dict[str, Any]:
    """Jinja passes over a variable that the template never reads."""
    if not isinstance(given := {} if given is None else given, Mapping):
        raise TypeError(f"chat_template_kwargs must be a dict, got {type(given).__name__}")
    words = set(re.findall(r"\w+", source))
    for name in given:
        if name in _RESERVED:
            raise ValueError(f"chat_template_kwargs cannot set {name!r}")
        if name not in words:
            raise ValueError(f"chat_template_kwargs: the template of {model} has no {name!r}")
    if not tools:
        return dict(given)
    if not (names := words & {"tools", "xml_tools"}):  # The second is SmolLM3's.
        raise UnusedToolsError(
            f"tools are unsupported by the chat template of {model}, which would not show them: "
            'describe them in a message, and force a call with tool_choice="required"'
        )
    return {**given, min(names): tools}


def _check_tool_results(
    messages: list[Any], render: Callable[[list[Any]], str], model: str
) -> None:
    """Some templates skip a role that they do not know."""
    if any(each["role"] == "tool" for each in messages):
        mark = _nonce()
        marked = [each | {"content": mark} if each["role"] == "tool" else each for each in messages]
        if mark not in render(marked):
            raise ValueError(
                f"the chat template of {model} drops messages with the role 'tool': "
                "give the result in a user's message"
            )


def _nonce() -> str:
    return f"{secrets.randbits(128):039d}"
