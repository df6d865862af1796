"""Visits each value in a call's arguments, together with the JSON Schemas that describe it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, TypeAlias

from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from flask_solidloop import exact_json
from flask_solidloop.mcp.protocol import Json, member

Path: TypeAlias = tuple[str | int, ...]
Visitor: TypeAlias = Callable[[Any, list[Json], Path], Any]
"""Gets a value, the schemas that may apply to it, and its path. Returns the value to keep."""

_COMBINATORS = ("allOf", "anyOf", "oneOf")


def rewrite(arguments: Any, root: Json, visit: Visitor) -> Any:
    """A copy of the arguments in which each value, outermost first, has passed through `visit`."""
    targets: dict[str, Any] = {}

    def expand(schemas: list[Any], seen: set[int]) -> Iterator[Json]:
        for schema in schemas:
            if isinstance(schema, dict) and id(schema) not in seen:
                seen.add(id(schema))
                yield schema
                if isinstance(reference := schema.get("$ref"), str):
                    if reference not in targets:
                        targets[reference] = _target_of(reference, root)
                    yield from expand([targets[reference]], seen)
                for keyword in _COMBINATORS:
                    if keyword in schema:
                        yield from expand(_listed(schema[keyword]), seen)

    def walk(value: Any, given: list[Any], path: Path) -> Any:
        schemas = list(expand(given, set()))
        value = visit(value, schemas, path)
        if isinstance(value, dict):
            return {
                key: walk(item, [_of_key(schema, key) for schema in schemas], (*path, key))
                for key, item in value.items()
            }
        if isinstance(value, list | tuple):
            return [
                walk(item, [_of_index(schema, index) for schema in schemas], (*path, index))
                for index, item in enumerate(value)
            ]
        return value

    return walk(arguments, [root], ())


def types_of(schemas: list[Json]) -> set[str]:
    """The JSON types that any of them names."""
    return {str(name) for schema in schemas for name in _listed(schema.get("type"))}


def decode_strings(arguments: Any, root: Json) -> Any:
    """Models often send an object or an array as JSON inside a string. This unpacks those."""

    def decode(value: Any, schemas: list[Json], path: Path) -> Any:
        if not path or not isinstance(value, str) or "string" in (types := types_of(schemas)):
            return value
        if {"{": "object", "[": "array"}.get(value.lstrip()[:1]) in types:
            with suppress(ValueError):
                return exact_json.loads(value)
        return value

    return rewrite(arguments, root, decode)


def _target_of(reference: str, root: Json) -> Any:
    resolver = Registry().with_resource("", DRAFT202012.create_resource(root)).resolver()
    with suppress(Unresolvable, ValueError, TypeError, AttributeError):
        return resolver.lookup(reference).contents
    return None


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _of_key(schema: Json, key: str) -> Any:
    patterned = next(iter(member(schema, "patternProperties").values()), None)
    return member(schema, "properties").get(key, patterned or schema.get("additionalProperties"))


def _of_index(schema: Json, index: int) -> Any:
    leading = _listed(schema.get("prefixItems"))
    return leading[index] if index < len(leading) else schema.get("items")
