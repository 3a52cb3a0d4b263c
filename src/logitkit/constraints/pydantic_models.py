"""The schema of a pydantic model, with the rules that pydantic leaves out of it."""

import re
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema

from logitkit.constraints.formats import NAIVE_DATETIME, UUID

_HOST_AND_PATH = r"://([a-z][a-z0-9]*(-[a-z0-9]+)*\.)+[a-z]{2,}(:[0-9]{1,4})?([/?#].*)?$"
_KEY_PATTERNS = {"integer": "^(0|-?[1-9][0-9]*)$", "uuid": f"^{UUID % '[1-8]'}$"}


class _Generator(GenerateJsonSchema):
    def generate_inner(self, schema: Any) -> dict[str, Any]:
        is_time = schema["type"] in ("date", "time", "datetime", "timedelta")
        if is_time and schema.keys() & {"le", "ge", "lt", "gt", "now_op"}:
            raise ValueError(f"the bounds of a {schema['type']} field cannot be enforced")
        if schema["type"] == "json":
            raise ValueError("a Json field cannot be enforced: give the type of its value")
        return super().generate_inner(schema)

    def model_schema(self, schema: Any) -> dict[str, Any]:
        """pydantic would drop further keys, so generating them only costs time."""
        result = super().model_schema(schema)
        if "properties" in result:
            result.setdefault("additionalProperties", False)
        return result

    def field_is_required(self, field: Any, total: bool) -> bool:
        """A Literal may be a union's tag, which pydantic demands in spite of its default."""
        is_literal = field["schema"].get("schema", {}).get("type") == "literal"
        return is_literal or super().field_is_required(field, total)

    def dict_schema(self, schema: Any) -> dict[str, Any]:
        def inner(name: str) -> dict[str, Any]:
            return self.generate_inner(schema[name]) if name in schema else {}

        keys, result = self.resolve_ref_schema(inner("keys_schema")), super().dict_schema(schema)
        closed = {k: v for k, v in result.items() if k != "propertyNames"}
        closed["additionalProperties"] = False
        if names := keys.get("enum", [keys["const"]] if "const" in keys else []):
            return closed | {"properties": {str(name): inner("values_schema") for name in names}}
        kind = keys.get("format") or keys.get("type", "")
        if pattern := keys.get("pattern") or _KEY_PATTERNS.get(kind):
            return closed | {"patternProperties": {pattern: inner("values_schema")}}
        return result

    def decimal_schema(self, schema: Any) -> dict[str, Any]:
        """Its other branch is a string, which need not hold a number."""
        number: dict[str, Any] = super().decimal_schema(schema)["anyOf"][0]
        if (places := schema.get("decimal_places")) is not None:
            number.setdefault("multipleOf", 10**-places)
        whole = 15  # A bound also rules out 1e999.
        if (digits := schema.get("max_digits")) is not None:
            whole = digits // 2 if places is None else digits - places
            number.setdefault("multipleOf", 10 ** (whole - digits))
        number["allOf"] = [{"exclusiveMinimum": -(10**whole), "exclusiveMaximum": 10**whole}]
        return number

    def datetime_schema(self, schema: Any) -> dict[str, Any]:
        if schema.get("tz_constraint") == "naive":
            return {"type": "string", "pattern": f"^{NAIVE_DATETIME}$"}
        return super().datetime_schema(schema)

    def timedelta_schema(self, schema: Any) -> dict[str, Any]:
        return super().timedelta_schema(schema) | {"pattern": "^([A-Z]+[0-9]{1,4})+[A-Z]$"}

    def url_schema(self, schema: Any) -> dict[str, Any]:
        result = super().url_schema(schema)
        if schemes := schema.get("allowed_schemes"):
            result["pattern"] = f"^({'|'.join(map(re.escape, schemes))}){_HOST_AND_PATH}"
        return result


def schema_of(model: type[BaseModel]) -> dict[str, Any]:
    return model.model_json_schema(schema_generator=_Generator)
