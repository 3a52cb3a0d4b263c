"""The `response_format` of a chat request."""

from collections.abc import Mapping
from typing import Any


def schema_of(form: Any) -> Any:
    """llama-cpp-python's `json_object` with a `schema`, or OpenAI's `json_schema`."""
    if form is None:
        return None
    given = {k: v for k, v in form.items() if v is not None} if isinstance(form, Mapping) else {}
    match given, len(given):  # Any other key could hold a schema that would be dropped.
        case {"type": "text"}, 1:
            return None
        case {"type": "json_object"}, 1:
            return {"type": "object"}
        case {"type": "json_object", "schema": schema}, 2:
            return schema
        case {"type": "json_schema", "json_schema": {"schema": schema}}, 2 if schema is not None:
            return schema
    raise ValueError(
        'response_format must have the type "text", "json_object" with any "schema", or '
        f'"json_schema" with ["json_schema"]["schema"], and no other keys, got {form!r:.80}'
    )
