"""The `response_format` of a chat request."""

from collections.abc import Mapping
from typing import Any


def schema_of(form: Any) -> Any:
    """llama-cpp-python's `json_object` with a `schema`, or OpenAI's `json_schema`."""
    kind = form.get("type", "text") if isinstance(form, Mapping) else form
    if form is None or kind == "text":
        return None
    if isinstance(form, Mapping):
        if kind == "json_object":
            return {"type": "object"} if form.get("schema") is None else form["schema"]
        inner = form.get("json_schema")
        if kind == "json_schema" and isinstance(inner, Mapping) and "schema" in inner:
            return inner["schema"]
    raise ValueError(
        'response_format must have the type "text", "json_object", or "json_schema" with '
        f'["json_schema"]["schema"], got {form!r:.80}'
    )
