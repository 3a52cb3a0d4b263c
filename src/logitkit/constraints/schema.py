"""A JSON schema, narrowed where llguidance alone would let an invalid text through."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

MAX_CHARACTERS = 2**22

_WITH_SCHEMA = ("items", "additionalItems", "additionalProperties")
_WITH_LIST = ("items", "prefixItems", "allOf", "anyOf", "oneOf")
DEFINITIONS = ("$defs", "definitions")
_WITH_DICT = ("properties", "patternProperties", *DEFINITIONS)
_COMBINING = {"$ref", "allOf", "anyOf", "oneOf"}
_OF_MEMBERS = {*_WITH_SCHEMA, "prefixItems", "properties", "patternProperties", "required"}
_COUNTS = {f"{end}{of}" for end in ("min", "max") for of in ("Length", "Items", "Properties")}
_INWARDS = {"minimum": 1, "exclusiveMinimum": 1, "maximum": -1, "exclusiveMaximum": -1}
_EXACT = 2**53  # llguidance holds numbers as float64.

# llguidance's own formats allow February 29 in any year, the year 0, and a 60th second.
_LEAP_YEAR = "([0-9]{2}(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_DAY = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_DATE = f"({_YEAR}-({_DAY})|{_LEAP_YEAR}-02-29)"
_HOUR_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_HOUR_MINUTE}:[0-5][0-9](\.[0-9]{{1,9}})?([zZ]|[+-]{_HOUR_MINUTE})"
_UUID = "H{8}-H{4}-%dH{3}-[89abAB]H{3}-H{12}".replace("H", "[0-9a-fA-F]")
_FORMAT_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    **{f"uuid{version}": _UUID % version for version in range(1, 9)},
}
# The standard's other formats, which llguidance enforces or refuses. Any further one is a note.
_FORMATS = {
    *("duration", "email", "idn-email", "hostname", "idn-hostname", "ipv4", "ipv6", "uuid"),
    *("uri", "uri-reference", "iri", "iri-reference", "uri-template", "regex"),
    *("json-pointer", "relative-json-pointer"),
}

# With one way to write the text between two values, all of it is forced, and none can loop.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def is_model_class(value: object) -> bool:
    """Whether it is a pydantic model's class, without importing pydantic."""
    return isinstance(value, type) and hasattr(value, "model_validate_json")


def subschemas(schema: Mapping[str, Any], path: str) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """The keyword, the JSON pointer and the schema of each child."""
    for keyword, value in schema.items():
        children: dict[str, Any] = {}
        if isinstance(value, list) and keyword in _WITH_LIST:
            children = {f"/{i}": each for i, each in enumerate(value)}
        elif isinstance(value, dict) and keyword in _WITH_DICT:
            children = {
                "/" + name.replace("~", "~0").replace("/", "~1"): each
                for name, each in value.items()
            }
        elif keyword in _WITH_SCHEMA:
            children = {"": value}
        for step, child in children.items():
            if isinstance(child, dict):
                yield keyword, f"{path}/{keyword}{step}", child


def walk(schema: dict[str, Any], path: str) -> list[tuple[str, dict[str, Any]]]:
    """The schema and all within it, each after its JSON pointer."""
    inner = (walk(child, child_path) for _, child_path, child in subschemas(schema, path))
    return [(path, schema), *chain.from_iterable(inner)]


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
        if len(text) > MAX_CHARACTERS:
            raise ValueError(f"it has over {MAX_CHARACTERS} characters")
        if not isinstance(schema := json.loads(text), dict):
            raise ValueError(f"expected an object, got {text:.60}")
        for path, each in walk(schema, "#"):
            _narrow(each, path)
        for each in _standing_alone(schema):
            _close(each)
        has_controls = re.search(r"\\u00[01]|\\u007f", json.dumps(schema, allow_nan=False))
    except json.JSONDecodeError as error:
        raise ValueError(f"invalid {name}: it is not JSON: {error}") from error
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"invalid {name}: {error}") from error
    # Through \u0061, an additional property could repeat the key "a" with any value.
    escapes = {} if has_controls else {"json_allowed_escapes": 'nrbtf\\"'}
    return schema | {"x-guidance": _LAYOUT | escapes}


def _standing_alone(root: dict[str, Any]) -> list[dict[str, Any]]:
    """The schemas that no other is combined with. Narrowing one cannot contradict a sibling, or
    hide that two branches of a oneOf overlap.
    """
    alone: dict[str, dict[str, Any]] = {}
    combined: list[str] = []

    def visit(schema: dict[str, Any], path: str, is_alone: bool) -> None:
        combining = schema.keys() & _COMBINING
        is_alone &= len(combining) + bool(schema.keys() & _OF_MEMBERS) <= 1
        if is_alone:
            alone[path] = schema
        elif "$ref" in schema:
            combined.append(str(schema["$ref"]))
        for keyword, child_path, child in subschemas(schema, path):
            is_shared = keyword == "oneOf" or (keyword == "allOf" and len(schema[keyword]) > 1)
            is_shared |= keyword in _OF_MEMBERS and "patternProperties" in schema
            visit(child, child_path, keyword in DEFINITIONS or (is_alone and not is_shared))

    visit(root, "#", True)
    if not combined:
        return list(alone.values())
    # A schema that is referred to may refer to any other.
    if not all(target.partition("#/")[2].startswith(DEFINITIONS) for target in combined):
        return []
    return [each for path, each in alone.items() if not path[2:].startswith(DEFINITIONS)]


def _close(schema: dict[str, Any]) -> None:
    """Who lists properties wants an object with those. Given leave, models add keys without end."""
    if (
        not isinstance(listed := schema.get("properties"), dict)
        or {"enum", "const"} & schema.keys()
    ):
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
    for keyword in schema.keys() & _INWARDS:
        if isinstance(bound := schema[keyword], int | float) and _EXACT < abs(bound) < 2**1000:
            # It is rounded to float64, and again when llguidance prints its digits.
            schema[keyword] = float(bound) + 2 * _INWARDS[keyword] * math.ulp(bound)
    for keyword in schema.keys() & {"const", "enum"}:
        if _has_inexact_integer(schema[keyword]):
            raise refuse(keyword, "an integer beyond 2^53 would be rounded")
    if isinstance(least := schema.get("minProperties"), int) and least > 1:
        is_open = schema.get("additionalProperties") is not False or "patternProperties" in schema
        if is_open and least > len(schema.get("required", ())):
            raise refuse("minProperties", "a key that is not listed could come twice")
    if isinstance(kind := schema.get("format"), str) and kind not in _FORMATS:
        del schema["format"]
        if pattern := _FORMAT_PATTERNS.get(kind):
            schema["allOf"] = [*schema.get("allOf", ()), {"pattern": f"^{pattern}$"}]


def _has_inexact_integer(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_inexact_integer, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and abs(value) > _EXACT
