"""JSON Schema to GBNF, by llama-cpp-python's converter, mended where it allows invalid output."""

import json
from typing import Any

from llama_cpp.llama_grammar import SchemaConverter

from logitkit.engine import JsonSchema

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


class _Converter(SchemaConverter):
    def visit(self, schema: Any, name: str) -> Any:
        if not isinstance(schema, dict):
            raise TypeError(f"expected an object, got {json.dumps(schema)}")
        if skipped := [key for key in schema if key in _NOT_ENFORCED and schema[key] is not False]:
            raise ValueError(f"a grammar cannot enforce {skipped[0]!r}")
        # Given a list of types, the converter forgets all else.
        if isinstance(kinds := schema.get("type"), list):
            if "enum" in schema or "const" in schema:
                schema = schema | {"type": None}
            else:
                schema = {"anyOf": [schema | {"type": kind} for kind in kinds]}
        return super().visit(schema, name)  # type: ignore[no-untyped-call]

    def _format_literal(self, literal: str) -> str:
        """The converter leaves JSON's backslashes as they are, so that GBNF reads them."""
        text = json.dumps(json.loads(literal), ensure_ascii=False)
        return json.dumps(text, ensure_ascii=False)


def schema_to_gbnf(schema: JsonSchema) -> str:
    converter: Any = _Converter(prop_order={}, allow_fetch=False, dotall=False, raw_pattern=False)  # type: ignore[no-untyped-call]
    try:
        # Always through text: the converter writes into the schema.
        tree = json.loads(schema if isinstance(schema, str) else json.dumps(schema))
        converter.visit(converter.resolve_refs(tree, "schema"), "")
    except Exception as error:  # It checks little, and so may raise anything.
        raise ValueError(f"invalid json_schema: {error}") from error
    converter._rules["char"] = _CHARACTER
    return str(converter.format_grammar())
