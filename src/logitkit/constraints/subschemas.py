"""The schemas within a JSON schema."""

from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any
from urllib.parse import unquote

_WITH_SCHEMA = ("items", "additionalItems", "additionalProperties")
_WITH_LIST = ("items", "prefixItems", "allOf", "anyOf", "oneOf")
DEFINITIONS = ("$defs", "definitions")
_WITH_DICT = ("properties", "patternProperties", *DEFINITIONS)
_COMBINING = {"$ref", "allOf", "anyOf", "oneOf"}
_OF_MEMBERS = {*_WITH_SCHEMA, "prefixItems", "properties", "patternProperties", "required"}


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


def walk_document(root: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    """All schemas in a document. A `$ref` may point anywhere in it, as in OpenAPI."""
    found = walk(root, "#")
    paths = {path for path, _ in found}
    for _, schema in found:  # The list grows meanwhile.
        if isinstance(path := schema.get("$ref"), str) and path[:2] == "#/" and path not in paths:
            target: Any = root
            for step in unquote(path).split("/")[1:]:
                key = step.replace("~1", "/").replace("~0", "~")
                target = target.get(key) if isinstance(target, dict) else None
            more = walk(target, path) if isinstance(target, dict) else []
            found += more
            paths |= {path, *(each for each, _ in more)}
    return found


def standing_alone(root: dict[str, Any]) -> list[dict[str, Any]]:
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
