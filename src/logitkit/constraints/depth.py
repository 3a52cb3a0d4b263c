"""How deep a grammar's references go. llguidance follows them by recursion, and could crash."""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from typing import Any

from logitkit.constraints.subschemas import DEFINITIONS, subschemas, walk_document

MAX_DEPTH = 1000

_DEFINITION = re.compile(r"^[ \t]*[?!]?([A-Za-z_][\w-]*+)[^:\n|]*+:", re.MULTILINE)
_NAME = re.compile(r"[A-Za-z_][\w-]*")


def check_schema_depth(schema: dict[str, Any]) -> None:
    schemas = dict(walk_document(schema))
    graph: dict[str, list[str]] = {}
    for path, each in schemas.items():
        graph[path] = [at for key, at, _ in subschemas(each, path) if key not in DEFINITIONS]
        if isinstance(target := each.get("$ref"), str):
            # One that goes by an anchor may lead anywhere, as a cycle may.
            graph[path].append(target if target in schemas else path)
    _check(graph, dict.fromkeys(graph, 1))


def check_lark_depth(source: str) -> None:
    """Words within strings may count as references, which only raises the bound."""
    _, *parts = _DEFINITION.split(source)
    bodies: dict[str, str] = {}
    for name, body in zip(parts[::2], parts[1::2], strict=True):
        bodies[name] = bodies.get(name, "") + body
    graph = {name: bodies.keys() & _NAME.findall(body) for name, body in bodies.items()}
    _check(graph, {name: 1 + min(body.count("("), 30) for name, body in bodies.items()})
    for found in re.finditer(r"%json\s*(?=\{)", source):
        with suppress(json.JSONDecodeError, RecursionError):  # llguidance refuses those itself.
            check_schema_depth(json.JSONDecoder().raw_decode(source, found.end())[0])


def _check(graph: Mapping[str, Iterable[str]], levels: Mapping[str, int]) -> None:
    """A chain may visit all that leads to a cycle, and then the deepest of the rest."""
    order, depths = TopologicalSorter(graph), dict[str, int]()
    with suppress(CycleError):
        order.prepare()
    while ready := order.get_ready():
        for name in ready:
            depths[name] = levels[name] + max(map(depths.__getitem__, graph[name]), default=0)
        order.done(*ready)
    cyclic = sum(count for name, count in levels.items() if name not in depths)
    if cyclic + max(depths.values(), default=0) > MAX_DEPTH:
        raise ValueError(f"its references may nest more than {MAX_DEPTH} levels deep")
