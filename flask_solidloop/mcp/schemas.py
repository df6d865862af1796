"""JSON Schemas: writing them from types, and checking arguments against given ones."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterable
from itertools import islice
from typing import Any, get_args

from jsonschema import Draft202012Validator, SchemaError
from jsonschema.validators import validator_for
from pydantic import PydanticUserError, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema
from referencing import Registry
from referencing.exceptions import Unresolvable

from flask_solidloop.content import Document, Image
from flask_solidloop.errors import ConfigurationError, ToolError
from flask_solidloop.mcp.protocol import Json

_MOST_PROBLEMS = 10
_LONGEST_PROBLEM = 300


class InvalidArguments(ToolError):
    """Says what is wrong with each argument, so that the caller can fix them all at once."""

    def __init__(self, problems: Iterable[tuple[Iterable[str | int], str]]) -> None:
        lines = (
            f"- {_brief('.'.join(map(str, path))) or 'arguments'}: {_brief(problem)}"
            for path, problem in islice(problems, _MOST_PROBLEMS)
        )
        super().__init__("\n".join(["Invalid arguments:", *lines]))


def _brief(text: str) -> str:
    half = _LONGEST_PROBLEM // 2
    return text if len(text) <= _LONGEST_PROBLEM else f"{text[:half]}…{text[-half:]}"


class SchemaWithoutTitles(GenerateJsonSchema):
    """Leaves out the titles that repeat each field's name: they cost tokens on every turn."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def output_of(annotation: Any) -> tuple[TypeAdapter[Any] | None, Json | None]:
    """The adapter of a return type that names fields, and its schema if that is an object's."""
    if annotation is inspect.Signature.empty or _has_attachment(annotation):
        return None, None
    try:
        adapter = TypeAdapter(annotation)
        schema = adapter.json_schema(mode="serialization", schema_generator=SchemaWithoutTitles)
    except PydanticUserError:
        return None, None
    if "$ref" in schema:  # a recursive model; the protocol wants an object at the root
        schema |= schema["$defs"][schema.pop("$ref").rpartition("/")[2]]
    if "properties" in schema or isinstance(schema.get("additionalProperties"), dict):
        return adapter, schema
    # `list[Order]` must keep a row's other fields back, just as `Order` does.
    return adapter if "$defs" in schema else None, None


def _has_attachment(annotation: Any) -> bool:
    return annotation in (Image, Document) or any(map(_has_attachment, get_args(annotation)))


def checked_schema(schema: Any, owner: str) -> Json:
    if not isinstance(schema, dict) or schema.get("type", "object") != "object":
        raise ConfigurationError(f'The input_schema of {owner} must have "type": "object".')
    try:
        validator_for(schema, Draft202012Validator).check_schema(schema)
    except SchemaError as error:
        raise ConfigurationError(
            f"The input_schema of {owner} is invalid at {error.json_path}: {error.message}"
        ) from None
    return {"type": "object", **schema}


def check_arguments(schema: Json, arguments: Any) -> None:
    # With its default registry, jsonschema would fetch any URL that a `$ref` names.
    validator = validator_for(schema, Draft202012Validator)(schema, registry=Registry())
    if errors := list(islice(validator.iter_errors(arguments), _MOST_PROBLEMS)):
        raise InvalidArguments((error.absolute_path, error.message) for error in errors)


def check_remote_arguments(schema: Json, arguments: Any) -> None:
    """Like `check_arguments`, but a schema that we cannot apply is left to its server."""
    try:
        validator_for(schema, Draft202012Validator).check_schema(schema)
        check_arguments(schema, arguments)
    except (SchemaError, Unresolvable, RecursionError, TypeError, AttributeError, re.error):
        return
