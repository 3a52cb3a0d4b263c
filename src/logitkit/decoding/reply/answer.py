"""What a Generation and a beam search's Hypothesis have in common."""

import json
from dataclasses import dataclass, field
from typing import Any, Literal

from logitkit.decoding.reply.tools import ToolCall

FinishReason = Literal["end", "stop", "length", "context", "interrupted", "error"]
ParseAs = Literal["text", "json"] | type[Any] | None


class IncompleteError(ValueError):
    """A constrained text ended before it was complete."""


@dataclass(frozen=True)
class Answer:
    """`reasoning` is None unless the model thought first."""

    text: str
    tokens: list[int]
    reasoning: str | None = field(default=None, kw_only=True)
    tool_calls: list[ToolCall] = field(default_factory=list, kw_only=True)
    _parse_as: ParseAs = field(default=None, kw_only=True, repr=False, compare=False)

    @property
    def parsed(self) -> Any:
        """The value of a constrained text: a pydantic model, decoded JSON, or else the text."""
        reason = vars(self)["finish_reason"]
        if self._parse_as is None and reason not in ("error", "interrupted"):
            raise ValueError("parsed needs json_schema, regex, choices, lark or grammar")
        if self._parse_as is None or reason != "end":
            raise IncompleteError(f"the text is incomplete: its finish reason is {reason!r}")
        if isinstance(self._parse_as, str):
            return json.loads(self.text) if self._parse_as == "json" else self.text
        return self._parse_as.model_validate_json(self.text)

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's message, as the OpenAI API has it, to append to the chat."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = list(map(describe_call, self.tool_calls))
        return message


def describe_call(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": json.dumps(call.arguments)}
    return {"id": call.id, "type": "function", "function": function}
