"""Rewrites a tool's schema for a provider that refuses it.

What a rewrite drops goes in a description. A call is still validated against the original.
"""

from __future__ import annotations

import json
from contextlib import suppress
from typing import Any

from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from flask_solidloop.llm.dialect import JSON

_COMBINATORS = ("anyOf", "oneOf", "allOf")
_REFUSED_AT_ROOT = (*_COMBINATORS, "enum", "not")
_TYPES = ("object", "array", "string", "number", "integer", "boolean")
_DROPPED_SILENTLY = ("$schema", "$id", "$defs", "definitions", "title")
_MOST_NESTED_REFERENCES = 3


def with_object_root(schema: JSON) -> JSON:
    """One object with the properties of all the root's branches, as OpenAI and Anthropic demand."""
    told = {key: schema[key] for key in _REFUSED_AT_ROOT if key in schema}
    if not told:
        return schema
    variants: dict[str, list[Any]] = {}
    for branch in _branches(schema, schema, _MOST_NESTED_REFERENCES):
        for name, variant in branch.get("properties", {}).items():
            if variant not in variants.setdefault(name, []):
                variants[name].append(variant)
    properties = {name: v[0] if len(v) == 1 else {"anyOf": v} for name, v in variants.items()}
    kept = {key: value for key, value in schema.items() if key not in told}
    return _described(kept | {"type": "object", "properties": properties}, told)


def simplified(schema: JSON) -> JSON:
    """Only the keywords that every provider takes, with references written out."""
    root = with_object_root(schema)
    return _simple(root, schema, _MOST_NESTED_REFERENCES) | {"type": "object"}


def _simple(schema: Any, root: JSON, references: int) -> JSON:
    if not isinstance(schema, dict):
        return {}
    if "$ref" in schema:
        return _simple(_resolved(schema, root), root, references - 1) if references else {}
    kept: JSON = {}
    told: JSON = {}
    for key, value in schema.items():
        if key == "properties" and isinstance(value, dict):
            kept[key] = {name: _simple(each, root, references) for name, each in value.items()}
        elif key in ("anyOf", "oneOf") and isinstance(value, list):
            kept["anyOf"] = [_simple(each, root, references) for each in value]
        elif key == "items" and isinstance(value, dict):
            kept[key] = _simple(value, root, references)
        elif _is_simple(key, value):
            kept[key] = value
        elif key not in _DROPPED_SILENTLY:
            told[key] = value
    if kept.get("type") == "array":
        kept.setdefault("items", {})
    return _described(kept, told)


def _is_simple(key: str, value: Any) -> bool:
    if key in ("required", "enum"):
        return isinstance(value, list) and all(isinstance(each, str) for each in value)
    return key == "description" or (key == "type" and value in (*_TYPES, "null"))


def _branches(schema: Any, root: JSON, depth: int) -> list[JSON]:
    """The schema, and each that it combines."""
    if not isinstance(schema, dict):
        return []
    schema = _resolved(schema, root)
    inner = [each for key in _COMBINATORS for each in schema.get(key, ())] if depth else []
    return [schema, *(branch for each in inner for branch in _branches(each, root, depth - 1))]


def _resolved(schema: JSON, root: JSON) -> JSON:
    rest = {key: value for key, value in schema.items() if key != "$ref"}
    with suppress(Unresolvable, KeyError, TypeError):
        resolver = Registry().resolver_with_root(DRAFT202012.create_resource(root))
        return {**resolver.lookup(schema["$ref"]).contents, **rest}
    return rest


def _described(schema: JSON, told: JSON) -> JSON:
    if not told:
        return schema
    return schema | {"description": f"{schema.get('description', '')} {json.dumps(told)}".lstrip()}
