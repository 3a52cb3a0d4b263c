"""The prompts of a request."""

import json
from typing import Any

from logitkit.decoding.prompt import Prompt
from logitkit.engine import Engine
from logitkit.server.errors import ApiError
from logitkit.server.fields import Fields, of_type
from logitkit.token_text import tokenize_mid_text

_CHARACTERS_PER_TOKEN = 32  # Far above any real text's mean.
_ROLES = ("system", "developer", "user", "assistant", "tool")


def check_length(given: Any, name: str, engine: Engine, least: int = 0) -> None:
    """What cannot fit is refused before it is tokenised, which takes time and memory."""
    size = len(given if isinstance(given, str) else json.dumps(given, ensure_ascii=False))
    if size > (most := max(_CHARACTERS_PER_TOKEN * engine.context_length, least)):
        message = (
            f"{name} has {size} characters, and at most {most} are read for a context of "
            f"{engine.context_length} tokens"
        )
        raise ApiError(message, name, code="context_length_exceeded")


def read_messages(fields: Fields, engine: Engine) -> Prompt:
    messages: list[Any] = fields.take("messages", of_type(list, "a list")) or []
    if not messages or not isinstance(messages[0], dict):
        raise ApiError("messages must be a list of objects, with at least one", "messages")
    for index, message in enumerate(messages):
        if isinstance(message, dict) and message.get("role") not in _ROLES:
            raise ApiError(
                f"the role of messages[{index}] must be one of {', '.join(_ROLES)}", "messages"
            )
    fields.names["prompt"] = "messages"
    shown = [fields.values.get(name) for name in ("tools", "chat_template_kwargs")]
    check_length([messages, *shown], "messages", engine, least=2**16)
    return messages


def listed_prompts(given: Any) -> list[Any]:
    """The entries of a `prompt` field, unchecked. A list of token ids is one prompt."""
    if isinstance(given, list) and given and not isinstance(given[0], int):
        return given
    return ["" if given is None else given]


def read_prompts(fields: Fields, engine: Engine) -> list[str | list[int]]:
    """A text or a list of token ids, or a list of either."""
    prompts = listed_prompts(fields.take("prompt"))
    for each in prompts:
        if not (isinstance(each, str) or (type(each) is list and set(map(type, each)) <= {int})):
            raise ApiError(
                "prompt must be a text, a list of token ids, or a list of those", "prompt"
            )
        check_length(each, "prompt", engine)
    if suffix := fields.take("suffix", of_type(str, "a string")):
        check_length(suffix, "suffix", engine)
        return [_with_suffix(each, suffix, engine) for each in prompts]
    return prompts


def _with_suffix(prompt: str | list[int], suffix: str, engine: Engine) -> list[int]:
    if not (markers := getattr(engine, "fim_tokens", None)):
        raise ApiError(f"suffix needs tokens for filling in, which {engine.name} lacks", "suffix")
    before = engine.tokenize(prompt, start=False) if isinstance(prompt, str) else prompt
    after = tokenize_mid_text(engine, suffix, special=False)
    return [*engine.tokenize(""), markers[0], *before, markers[1], *after, markers[2]]
