"""Finding the keyword for which llguidance refuses a schema. Its messages give no path."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from logitkit.constraints.subschemas import DEFINITIONS, subschemas, walk_document

_MOST_TRIES = 400


def blame(root: dict[str, Any], cause: str, failure: Callable[[Mapping[str, Any]], str]) -> str:
    """Goes down to the innermost schema that fails in the same way, and then drops each keyword."""
    known = dict(walk_document(root))
    if unknown := re.match(r'Unimplemented keys: \["(.*?)"', cause):
        paths = [path for path, schema in known.items() if unknown[1] in schema]
        # A definition may be unused, and is then not the cause.
        path = min(paths, key=lambda each: each[2:].startswith(DEFINITIONS), default="#")
        return f"{unknown[1]!r} at {path} cannot be enforced: llguidance does not support it"
    shared = {key: root[key] for key in (*DEFINITIONS, "x-guidance") if key in root}
    tries = iter(range(_MOST_TRIES, 0, -1))

    def fails(schema: Mapping[str, Any]) -> bool:
        return bool(next(tries, 0)) and failure({**schema, **shared}) == cause

    path, seen = "#", {"#"}
    while True:
        schema = known[path]
        inner = [each for key, each, _ in subschemas(schema, path) if key not in DEFINITIONS]
        inner += [target] if isinstance(target := schema.get("$ref"), str) else []
        failing = (each for each in inner if each in known.keys() - seen and fails(known[each]))
        if (found := next(failing, None)) is None:
            break
        seen.add(path := found)

    keywords = sorted(schema.keys() - shared.keys(), key=lambda key: (key not in cause, key))
    for keyword in keywords:
        if keyword in cause or not fails({k: v for k, v in schema.items() if k != keyword}):
            return f"{keyword!r} at {path} cannot be enforced: {_plain(cause)}"
    return f"the schema at {path} cannot be enforced: {_plain(cause)}"


def _plain(cause: str) -> str:
    """Some of llguidance's messages advise options that would let invalid texts through."""
    if cause.startswith("oneOf constraints"):
        return "its branches may overlap: use anyOf, or give each a type and a required constant"
    return cause
