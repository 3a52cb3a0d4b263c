"""Tool calls: the grammar that forces one, and reading them from a text."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from logitkit.constraints.forcing import FiniteLark
from logitkit.constraints.schema import prepare_schema
from logitkit.engine import Tokenizer, Tool
from logitkit.extras import needs_extra
from logitkit.token_text import bytes_of, lone_token

ToolChoice = str | Mapping[str, Any]

OPENING, CLOSING = "<tool_call>", "</tool_call>"
# Other templates use the same tags around XML.
_JSON_FORM = re.compile(rf"""{OPENING}\s*\{{\s*["'](name|arguments)["']""")
_SPACE = re.compile(r"\s*")
_CLOSING = re.compile(rf"\s*{CLOSING}\s*")


class ToolCall(NamedTuple):
    """A call that the model made. Give `id` as the `tool_call_id` of the message that answers."""

    name: str
    arguments: dict[str, Any]
    id: str


class CallReader(NamedTuple):
    """`tagged` says whether calls stand in `<tool_call>` tags. Else the whole text is one call."""

    names: Collection[str]
    tagged: bool

    @property
    def opening(self) -> str:
        return OPENING if self.tagged else "{"

    def read(self, text: str) -> tuple[str, list[tuple[str, dict[str, Any]]]]:
        """The text without its calls, and those. What is no whole call to a tool stays text."""
        kept, calls, position = [], [], 0
        while (start := text.find(self.opening, position)) >= 0:
            if not (found := self._call_at(text, start)):
                if not self.tagged:
                    break
                kept.append(text[position : (position := start + 1)])
                continue
            kept.append(text[position:start])
            name, arguments, position = found
            calls.append((name, arguments))
        return "".join([*kept, text[position:]]), calls

    def _call_at(self, text: str, start: int) -> tuple[str, dict[str, Any], int] | None:
        space = _SPACE.match(text, start + len(OPENING) * self.tagged)
        assert space is not None
        try:  # The JSON comes first, since a string in it may hold the closing tag.
            call, end = json.JSONDecoder().raw_decode(text, space.end())
            name, arguments = call["name"], call.get("arguments", {})
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            is_call = name in self.names and isinstance(arguments, dict)
        except (ValueError, TypeError, KeyError, RecursionError):
            return None
        closing = (_CLOSING if self.tagged else _SPACE).match(text, end)
        return (name, arguments, closing.end()) if is_call and closing else None


def asks_for_tagged_calls(tokenizer: Tokenizer, prompt: Sequence[int]) -> bool:
    """Whether the prompt shows the model the JSON form of `<tool_call>`."""
    return bool(_JSON_FORM.search(bytes_of(tokenizer, prompt).decode(errors="replace")))


def forced_tools(tools: Sequence[Tool], choice: ToolChoice | None) -> list[Tool]:
    """The tools of which one must be called. There are none under "auto" and "none"."""
    if choice in (None, "auto", "none"):
        return []
    if not tools:
        raise ValueError("tool_choice needs tools")
    if choice == "required":
        return list(tools)
    function = choice.get("function", choice) if isinstance(choice, Mapping) else None
    name = function.get("name") if isinstance(function, Mapping) else choice
    if named := [tool for tool in tools if tool["function"]["name"] == name]:
        return named
    raise ValueError(
        f'tool_choice must be "auto", "none", "required" or one of the tools, got {name!r:.60}'
    )


def arguments_schema(tool: Tool) -> dict[str, Any]:
    """The checked schema of a tool's arguments, without llguidance's options."""
    with needs_extra("constraints"):
        from logitkit.constraints.compiling import checked_schema

    function = tool["function"]
    schema = {"type": "object", **(function.get("parameters") or {"properties": {}})}
    if schema.get("properties") == {} and not schema.get("required"):  # It takes no arguments.
        schema.setdefault("additionalProperties", False)
    if schema["type"] != "object":
        raise ValueError(f"the parameters of tool {function['name']!r} must be of type object")
    checked_schema(schema, f"parameters of tool {function['name']!r}")
    return schema


def call_grammar(tokenizer: Tokenizer, tools: Sequence[Tool], *, tagged: bool) -> str:
    """A Lark grammar for one call to any of these tools."""

    def literal(text: str) -> str:
        token = lone_token(tokenizer, text)
        is_special = token is not None and not tokenizer.token_bytes(token)
        return f"<[{token}]>" if is_special else json.dumps(text)

    def call(tool: Tool) -> str:
        name = json.dumps(tool["function"]["name"], ensure_ascii=False)
        schema = prepare_schema(arguments_schema(tool), "parameters")
        start = f'{{"name": {name}, "arguments": '
        return f'{json.dumps(start)} %json {json.dumps(schema)} "}}"'

    start = rf'{literal(OPENING)} "\n" call "\n" {literal(CLOSING)}' if tagged else "call"
    return FiniteLark(f"start: {start}\ncall: {' | '.join(map(call, tools))}")
