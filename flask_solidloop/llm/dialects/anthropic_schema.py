"""Fits a JSON Schema to the part of it that Anthropic's structured output takes.

Any other keyword is refused, so it goes in the description. The answer is validated here anyway.
"""

from __future__ import annotations

import json
from typing import Any

from flask_solidloop.llm.dialect import JSON

_SUPPORTED = {"type", "title", "description", "required", "enum", "const", "$ref"}
_FORMATS = {
    "date",
    "date-time",
    "time",
    "duration",
    "email",
    "hostname",
    "uri",
    "ipv4",
    "ipv6",
    "uuid",
}


def narrowed(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return schema
    kept: JSON = {}
    told: JSON = {}
    for key, value in schema.items():
        if key in ("properties", "$defs"):
            kept[key] = {name: narrowed(each) for name, each in value.items()}
        elif key in ("anyOf", "oneOf", "allOf"):
            kept[key.replace("one", "any")] = [narrowed(each) for each in value]
        elif key == "items":
            kept[key] = narrowed(value)
        elif _is_taken(key, value):
            kept[key] = value
        elif key != "discriminator":
            told[key] = value
    if "properties" in schema:
        kept.setdefault("additionalProperties", False)
    if told:
        kept["description"] = f"{kept.get('description', '')} {json.dumps(told)}".lstrip()
    return kept


def _is_taken(key: str, value: Any) -> bool:
    # A `dict` field is left open, to be refused: closed, it could only ever come back empty.
    return (
        key in _SUPPORTED
        or key == "additionalProperties"
        or (key == "format" and value in _FORMATS)
        or (key == "minItems" and value in (0, 1))
    )
