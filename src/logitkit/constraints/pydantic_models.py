"""The schema of a pydantic model, with the rules that pydantic leaves out of it."""

import re
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema

_HOST_AND_PATH = r"://([a-z][a-z0-9]*(-[a-z0-9]+)*\.)+[a-z]{2,}(:[0-9]{1,4})?([/?#].*)?$"


class _Generator(GenerateJsonSchema):
    def model_schema(self, schema: Any) -> dict[str, Any]:
        """pydantic would drop further keys, so generating them only costs time."""
        result = super().model_schema(schema)
        if "properties" in result:
            result.setdefault("additionalProperties", False)
        return result

    def url_schema(self, schema: Any) -> dict[str, Any]:
        result = super().url_schema(schema)
        if schemes := schema.get("allowed_schemes"):
            result["pattern"] = f"^({'|'.join(map(re.escape, schemes))}){_HOST_AND_PATH}"
        return result


def schema_of(model: type[BaseModel]) -> dict[str, Any]:
    return model.model_json_schema(schema_generator=_Generator)
