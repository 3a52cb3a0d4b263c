"""Messages as the OpenAI API has them, in the form that chat templates expect."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from logitkit.engine import Message


def normalize_messages(messages: Sequence[Message], template: str) -> list[dict[str, Any]]:
    """New dicts, each with a string as its content. `template` is the template's source."""
    if not isinstance(messages, Sequence) or isinstance(messages, str):
        raise TypeError(f"messages must be a list, got {type(messages).__name__}")
    if not messages:
        raise ValueError("there are no messages to answer")
    return [_normalize(each, f"message {i}", template) for i, each in enumerate(messages)]


def _normalize(given: Message, name: str, template: str) -> dict[str, Any]:
    is_message = isinstance(given, Mapping) and "role" in given
    if not is_message or not ("content" in given or given.get("tool_calls")):
        raise TypeError(f"{name} must be a dict with a 'role' and a 'content'")
    # Templates test whether a key is there, and clients write None for those that are not.
    message = {key: value for key, value in given.items() if value is not None}
    if not isinstance(role := given["role"], str):
        raise TypeError(f"'role' of {name} must be a str, got {type(role).__name__}")
    if role == "developer" and not re.search(r"""['"]developer['"]""", template):
        message["role"] = "system"
    message["content"] = _text_of(message.get("content", "" if role == "assistant" else None), name)
    if calls := message.pop("tool_calls", None):
        calls = [_normalize_call(call, name) for call in calls]
        if "tool_calls" in template:
            message["tool_calls"] = calls
        else:  # It would drop them. SmolLM's expects them in the content, in this form.
            texts = (json.dumps(call["function"], ensure_ascii=False) for call in calls)
            parts = [message["content"], *(f"<tool_call>\n{text}\n</tool_call>" for text in texts)]
            message["content"] = "\n".join(filter(None, parts))
    return message


def _text_of(content: object, name: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise TypeError(
            f"'content' of {name} must be a str or a list of parts, got {type(content).__name__}"
        )
    for part in content:
        if not isinstance(part, Mapping) or not isinstance(part.get("text"), str):
            found = part.get("type") if isinstance(part, Mapping) else part
            raise TypeError(f"'content' of {name} may hold only text parts, got {found!r:.60}")
    return "\n".join(part["text"] for part in content)  # As vLLM joins them.


def _normalize_call(call: Any, name: str) -> dict[str, Any]:
    """The API has the arguments as JSON text, and templates want a dict."""
    try:
        function = call["function"]
        arguments = function.get("arguments") or {}
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        return {**call, "function": {"name": function["name"], "arguments": arguments}}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"each of the 'tool_calls' of {name} needs a 'function' with a 'name', and JSON as "
            f"its 'arguments', got {call!r:.100}"
        ) from error
