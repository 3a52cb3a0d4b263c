"""A JSON schema, narrowed where llguidance alone would let an invalid text through."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any

from logitkit.constraints.depth import check_schema_depth
from logitkit.constraints.formats import keywords_for
from logitkit.constraints.subschemas import standing_alone, walk_document
from logitkit.engine import MAX_GRAMMAR_CHARACTERS

_COUNTS = {f"{end}{of}" for end in ("min", "max") for of in ("Length", "Items", "Properties")}
_EXACT = 2**53  # llguidance holds numbers as float64.
_LARGEST = 9e18  # It refuses bounds beyond int64.

# With one way to write the text between two values, all of it is forced, and none can loop.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def is_model_class(value: object) -> bool:
    """Whether it is a pydantic model's class, without importing pydantic."""
    return isinstance(value, type) and hasattr(value, "model_validate_json")


def prepare_schema(given: Any, name: str) -> dict[str, Any]:
    """A new dict from a dict, JSON text or a pydantic model's class."""
    if is_model_class(given):
        from logitkit.constraints.pydantic_models import schema_of

        given = schema_of(given)
    if not isinstance(given, str | Mapping):
        raise TypeError(
            f"{name} must be a dict, JSON text or a pydantic model's class, "
            f"got {type(given).__name__}"
        )
    try:
        text = given.removeprefix("\ufeff") if isinstance(given, str) else json.dumps(dict(given))
        if len(text) > MAX_GRAMMAR_CHARACTERS:
            raise ValueError(f"it has over {MAX_GRAMMAR_CHARACTERS} characters")
        if not isinstance(schema := json.loads(text), dict):
            raise ValueError(f"expected an object, got {text:.60}")
        check_schema_depth(schema)
        for path, each in (schemas := walk_document(schema)):
            _narrow(each, path)
        for each in standing_alone(schema):
            _close(each)
        json.dumps(schema, allow_nan=False)
        has_controls = _has_control_characters([each for _, each in schemas])
    except json.JSONDecodeError as error:
        raise ValueError(f"invalid {name}: it is not JSON: {error}") from error
    except (ArithmeticError, TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"invalid {name}: {error}") from error
    # Through \u0061, an additional property could repeat the key "a" with any value.
    escapes = {} if has_controls else {"json_allowed_escapes": 'nrbtf\\"'}
    return schema | {"x-guidance": _LAYOUT | escapes}


def _close(schema: dict[str, Any]) -> None:
    """Allow only an object with the listed properties. Small models add others without end."""
    listed = schema.get("properties")
    if not isinstance(listed, dict) or {"enum", "const"} & schema.keys():
        return
    schema.setdefault("type", "object")
    needs_more = "minProperties" in schema or not listed.keys() >= set(schema.get("required", ()))
    if listed and not needs_more:
        schema.setdefault("additionalProperties", False)


def _narrow(schema: dict[str, Any], path: str) -> None:
    def refuse(keyword: str, cause: str) -> ValueError:
        return ValueError(f"{keyword!r} at {path} cannot be enforced: {cause}")

    if "x-guidance" in schema:
        raise refuse("x-guidance", "logitkit sets llguidance's options")
    if schema.get("uniqueItems") is False:
        del schema["uniqueItems"]
    for keyword in schema.keys() & _COUNTS:
        if (count := schema[keyword]) is None:
            del schema[keyword]
        elif isinstance(count, float) and count.is_integer():
            schema[keyword] = int(count)
    _narrow_bound(schema, "minimum", "exclusiveMinimum", 1)
    _narrow_bound(schema, "maximum", "exclusiveMaximum", -1)
    for keyword in schema.keys() & {"const", "enum"}:
        if _has_inexact_integer(schema[keyword]):
            raise refuse(keyword, "an integer beyond 2^53 would be rounded")
    if isinstance(least := schema.get("minProperties"), int) and least > 1:
        is_open = schema.get("additionalProperties") is not False or "patternProperties" in schema
        if is_open and least > len(schema.get("required", ())):
            raise refuse("minProperties", "a key that is not listed could come twice")
    kind = schema.get("format")
    if isinstance(kind, str) and "format" not in (more := keywords_for(kind)):
        del schema["format"]
        if more:
            schema["allOf"] = [*schema.get("allOf", ()), more]


def _narrow_bound(schema: dict[str, Any], name: str, exclusive: str, inwards: int) -> None:
    if isinstance(schema.get(exclusive), bool):  # Draft 4 flags the other keyword.
        is_exclusive = schema.pop(exclusive)
        if is_exclusive and name in schema:
            schema[exclusive] = schema.pop(name)
    for keyword in (name, exclusive):
        if not isinstance(bound := schema.get(keyword), int | float) or isinstance(bound, bool):
            continue
        if -inwards * bound > _LARGEST:
            schema[keyword] = -inwards * _LARGEST
        elif abs(bound) > _EXACT:  # It is rounded to float64, and again when it is printed.
            schema[keyword] = float(bound) + 2 * inwards * math.ulp(bound)
        elif keyword == exclusive and inwards * bound >= 0 and bound % 1 == 0:
            # llguidance lets 1 pass in (1, 1.5]. So the bound becomes one just inside.
            del schema[keyword]
            step = 1 if schema.get("type") == "integer" else (abs(bound) or 1) * 1e-12
            inside = bound + inwards * step
            schema[name] = (max if inwards > 0 else min)(inside, schema.get(name, inside))


def _has_control_characters(schemas: list[dict[str, Any]]) -> bool:
    """Whether a value or a key can be written only with a \\u escape."""
    texts = [[each.get(key) for key in ("const", "enum", "required")] for each in schemas]
    texts += [list(each.get("properties", ())) for each in schemas]
    return bool(re.search(r"(?<!\\)(\\\\)*\\u00([01]|7f)", json.dumps(texts)))


def _has_inexact_integer(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_inexact_integer, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and abs(value) > _EXACT
