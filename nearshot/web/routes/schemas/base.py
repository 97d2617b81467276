"""Base classes and field types of the API models, and post-processing of the OpenAPI schema.

No public name is derived from a Python identifier. A model's `title` is its OpenAPI schema name,
and a field's alias is its JSON key or query parameter.
"""

import json
import re
from typing import Annotated, Any

from pydantic import BaseModel, Field

RecordId = Annotated[int, Field(ge=1, le=2**53)]
"""The id of a photo, file or job, in JavaScript's integer range. Clients never send paths."""

BoundedText = Annotated[str, Field(max_length=1000)]

_SCHEMA_REFERENCE_PATTERN = re.compile(r'(?<="#/components/schemas/)[^"]+')


class RequestModel(BaseModel, extra="forbid"):
    """A request body or query string. Each field declares an `alias`. Unknown keys are errors."""


class ResponseModel(BaseModel):
    """A response body, or part of one. Each field declares a `serialization_alias`."""


class ErrorResponse(ResponseModel, title="Problem"):
    """The body of a 4xx response."""

    message: str = Field(serialization_alias="detail")


def finalize_openapi_schema(generated_schema: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of FastAPI's schema with public schema names, time formats and security."""
    # FastAPI names each component after its Python class. Rename it to the model's `title`.
    components = generated_schema["components"]["schemas"]
    public_names = {class_name: component["title"] for class_name, component in components.items()}
    schema_json = json.dumps(generated_schema)
    schema_json = _SCHEMA_REFERENCE_PATTERN.sub(lambda match: public_names[match[0]], schema_json)
    # Camera clocks have no time zone, which the format "date-time" requires.
    schema_json = schema_json.replace('"date-time"', '"date-time-local"')

    schema: dict[str, Any] = json.loads(schema_json)
    schema["components"]["schemas"] = {
        component["title"]: component for component in schema["components"]["schemas"].values()
    }
    # FastAPI does not know about `AuthMiddleware`.
    schema["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    schema["security"] = [{"token": []}]
    return schema
