"""Validates arguments with Pydantic, so that none is dropped or rounded on its way to a tool."""

from __future__ import annotations

import math
from contextlib import suppress
from decimal import Decimal
from typing import Any

from pydantic import BaseModel, ValidationError

from flask_solidloop.exact_json import LongNumber
from flask_solidloop.mcp.protocol import Json, encode, member
from flask_solidloop.mcp.schema_walk import Path, rewrite, types_of
from flask_solidloop.mcp.schemas import InvalidArguments

_FLOAT_DIGITS = 17


def validate(model: type[BaseModel], schema: Json, arguments: Any) -> BaseModel:
    """An unknown field is refused at every depth, except by a model that has `extra="allow"`."""
    arguments = rewrite(arguments, schema, _exact_number)
    # Pydantic's `extra="forbid"` overrides "allow" too, so it must not see the allowed fields.
    declared = rewrite(arguments, schema, _without_allowed_extras)
    try:
        try:
            values = model.model_validate_json(encode(declared), extra="forbid")
            if declared == arguments:
                return values
        except ValidationError as error:
            if declared == arguments or any(map(_is_unknown_field, error.errors())):
                raise
        return model.model_validate_json(encode(arguments))
    except ValidationError as error:
        raise InvalidArguments((e["loc"], e["msg"]) for e in error.errors()) from None


def _is_unknown_field(error: Any) -> bool:
    return error["type"] in ("extra_forbidden", "unexpected_keyword_argument")


def _without_allowed_extras(value: Any, schemas: list[Json], path: Path) -> Any:
    is_open = any("properties" in each and each.get("additionalProperties") for each in schemas)
    if not is_open or not isinstance(value, dict):
        return value
    declared = {key for schema in schemas for key in member(schema, "properties")}
    return {key: item for key, item in value.items() if key in declared}


def _exact_number(value: Any, schemas: list[Json], path: Path) -> Any:
    """Turn a long JSON number into a string, which Pydantic reads without rounding."""
    if isinstance(value, dict | list | None):
        return value
    types = types_of(schemas)
    is_float = "number" in types and "string" not in types  # A Decimal's schema has both.
    if (isinstance(value, float) or is_float) and not _is_finite(value):
        raise InvalidArguments([(path, "Input should be a finite number, in a float's range")])
    if not isinstance(value, LongNumber | Decimal) or is_float:
        return value
    if types & {"number", "integer"}:
        return str(value)
    if not types and len(Decimal(str(value)).as_tuple().digits) > _FLOAT_DIGITS:
        raise InvalidArguments([(path, "Input would be rounded. Send fewer digits, or a string")])
    return value


def _is_finite(value: Any) -> bool:
    # NaN is above no limit, so it would slip past a rule such as `amount > 100`.
    if isinstance(value, LongNumber):
        return value.is_in_range
    with suppress(ValueError, TypeError):
        return math.isfinite(float(str(value)))
    return True
