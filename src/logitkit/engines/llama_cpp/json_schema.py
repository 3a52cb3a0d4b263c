"""JSON Schema to GBNF, by llama-cpp-python's converter, mended where it allows invalid output."""

import json
import re
from typing import Any

from llama_cpp.llama_grammar import SchemaConverter

from logitkit.engine import JsonSchema
from logitkit.engines.llama_cpp.grammar import MAX_CHARACTERS

# The converter skips these without a word.
_NOT_ENFORCED = frozenset(
    {
        *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
        *("contains", "uniqueItems", "minProperties", "maxProperties", "patternProperties"),
        *("propertyNames", "dependencies", "dependentRequired", "dependentSchemas", "not", "if"),
    }
)
# The converter's own rule takes raw control characters into strings, which no JSON parser does.
_CHARACTER = r'[^"\\\x00-\x1F] | "\\" (["\\/bfnrt] | "u" [0-9a-fA-F]{4})'
# The converter spells out each repeat. So many never fit in a grammar, unless a pattern has them.
_MOST_REPEATS = MAX_CHARACTERS // 4
_COUNTS = frozenset({"minItems", "maxItems", "minLength", "maxLength"})
_LISTS = frozenset({"required", "enum"})
_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_STRAYS = {"]": r"[\]]", "}": "[}]"}
_PATTERN_PART = re.compile(
    r"\\. | \[(?:\\.|[^\]\\])*\]? | \{(?P<counts>[^}]*)\}? | [\]}]",
    re.VERBOSE | re.DOTALL,
)


class _Converter(SchemaConverter):
    _size = 0

    def visit(self, schema: Any, name: str) -> Any:
        if not isinstance(schema, dict):
            raise TypeError(f"expected an object, got {json.dumps(schema)}")
        if skipped := [key for key in schema if key in _NOT_ENFORCED and schema[key] is not False]:
            raise ValueError(f"a grammar cannot enforce {skipped[0]!r}")
        schema = schema | {key: _count(key, schema[key]) for key in schema.keys() & _COUNTS}
        for key in schema.keys() & _LISTS:
            if isinstance(schema[key], str):  # The converter would take its characters.
                raise TypeError(f"{key} must be a list, got {json.dumps(schema[key])}")
        # Given a list of types, the converter forgets all else.
        if isinstance(kinds := schema.get("type"), list):
            if "enum" in schema or "const" in schema:
                schema = schema | {"type": None}
            else:
                schema = {"anyOf": [schema | {"type": kind} for kind in dict.fromkeys(kinds)]}
        elif kinds not in (None, *_TYPES):
            raise ValueError(f"type must be one of {', '.join(_TYPES)}, got {json.dumps(kinds)}")
        return super().visit(schema, name)  # type: ignore[no-untyped-call]

    def _visit_pattern(self, pattern: str, name: str) -> Any:
        counts = [part["counts"] for part in _PATTERN_PART.finditer(pattern) if part["counts"]]
        if sum(map(int, re.findall(r"\d+", " ".join(counts)))) > _MOST_REPEATS:
            raise ValueError(f"the counts in a pattern must add up to at most {_MOST_REPEATS}")
        # A lone ] or } stands for itself, but the converter never gets past it.
        pattern = _PATTERN_PART.sub(lambda part: _STRAYS.get(part[0], part[0]), pattern)
        return super()._visit_pattern(pattern, name)  # type: ignore[no-untyped-call]

    def _add_rule(self, name: str, rule: str) -> Any:
        known = len(self._rules)
        key = super()._add_rule(name, rule)  # type: ignore[no-untyped-call]
        self._size += len(rule) * (len(self._rules) - known)
        if self._size > MAX_CHARACTERS:
            raise ValueError(
                f"its grammar has over {MAX_CHARACTERS} characters: lower or drop its lengths"
            )
        return key

    def _format_literal(self, literal: str) -> str:
        """The converter leaves JSON's backslashes as they are, so that GBNF reads them."""
        text = json.dumps(json.loads(literal), ensure_ascii=False)
        return json.dumps(text, ensure_ascii=False)


def _count(key: str, value: Any) -> int | None:
    """2.0 is an integer to JSON Schema. One that is cut down is still too great, if it is used."""
    if value is None:
        return 0 if key.startswith("min") else None
    if type(value) not in (int, float) or value < 0 or value % 1:
        raise ValueError(f"{key} must be an integer >= 0, got {json.dumps(value)}")
    return min(int(value), _MOST_REPEATS)


def schema_to_gbnf(schema: JsonSchema) -> str:
    converter: Any = _Converter(prop_order={}, allow_fetch=False, dotall=False, raw_pattern=False)  # type: ignore[no-untyped-call]
    try:
        # Always through text: the converter writes into the schema.
        tree = json.loads(schema if isinstance(schema, str) else json.dumps(schema))
        converter.visit(converter.resolve_refs(tree, "schema"), "")
    except json.JSONDecodeError as error:
        raise ValueError(f"invalid json_schema: it is not JSON: {error}") from error
    except Exception as error:  # It checks little, and so may raise anything.
        raise ValueError(f"invalid json_schema: {error}") from error
    converter._rules["char"] = _CHARACTER
    return str(converter.format_grammar())
