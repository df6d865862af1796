"""Writes a tool's defaults into a call's arguments, so that a later deploy cannot change them."""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import reduce
from operator import getitem
from typing import Any

from pydantic import AliasChoices, AliasPath, BaseModel, RootModel
from pydantic.fields import FieldInfo
from pydantic_core import to_json

from flask_solidloop import exact_json
from flask_solidloop.mcp.protocol import Json, member
from flask_solidloop.mcp.schema_walk import Path, rewrite
from flask_solidloop.mcp.schemas import InvalidArguments, check_remote_arguments


def with_model_defaults(arguments: Json, validate: Callable[[Json], BaseModel]) -> Json:
    """For a local tool. A default is kept only if validating it gives the same value again."""
    values = validate(arguments)
    before, defaults = {}, {}
    for path, value, field in _omitted(arguments, values, ()):
        before[path] = value
        if _may_fill(path[:-1], value):
            default = value if field.default_factory else field.default
            try:
                defaults[path] = exact_json.loads(to_json(default, by_alias=True, round_trip=True))
            except (ValueError, TypeError):
                continue

    def is_faithful(filled: Json, paths: list[Path]) -> bool:
        after = {path: value for path, value, _ in _omitted(arguments, validate(filled), ())}
        return all(path in after and after[path] == before[path] for path in paths)

    return _fill(arguments, defaults, is_faithful)


def with_schema_defaults(arguments: Json, schema: Json) -> Json:
    """For a remote tool. A default is kept only if the schema accepts it."""
    defaults: dict[Path, Any] = {}

    def collect(value: Any, schemas: list[Json], path: Path) -> Any:
        if isinstance(value, dict):
            # Of the branches of a union, only one that describes this value has a say.
            is_union = any(_object_branches(each) > 1 for each in schemas)
            fitting = [each for each in schemas if not is_union or _describes(each, value, schema)]
            for each in fitting if not is_union or len(fitting) == 1 else []:
                for key, field in member(each, "properties").items():
                    has_default = isinstance(field, dict) and "default" in field
                    if key not in value and has_default and _may_fill(path, field["default"]):
                        defaults[*path, key] = field["default"]
        return value

    def is_valid(filled: Json, paths: list[Path]) -> bool:
        check_remote_arguments(schema, filled)
        return True

    rewrite(arguments, schema, collect)
    return _fill(arguments, defaults, is_valid)


def _may_fill(parent: Path, default: Any) -> bool:
    """Whether to write a default out. Not a nested null: `exclude_unset` would then keep it."""
    return not parent or default is not None


def _object_branches(schema: Json) -> int:
    branches = schema.get("anyOf") or schema.get("oneOf")
    if not isinstance(branches, list):
        return 0
    return sum(
        isinstance(each, dict) and each.get("type", "object") == "object" for each in branches
    )


def _describes(branch: Json, value: Json, root: Json) -> bool:
    definitions = {key: root[key] for key in ("$defs", "definitions") if key in root}
    try:
        check_remote_arguments(definitions | branch, value)
    except InvalidArguments:
        return False
    return "properties" in branch and value.keys() <= member(branch, "properties").keys()


def _fill(
    arguments: Json, defaults: dict[Path, Any], accepts: Callable[[Json, list[Path]], bool]
) -> Json:
    """Tries one field at a time, for all the items of a list at once."""
    by_field: dict[Path, list[Path]] = {}
    for path in defaults:
        by_field.setdefault(tuple(key for key in path if isinstance(key, str)), []).append(path)
    for paths in by_field.values():
        filled = deepcopy(arguments)
        for path in paths:
            holder: Any = reduce(getitem, path[:-1], filled)  # type: ignore[arg-type]
            holder[path[-1]] = deepcopy(defaults[path])
        try:
            arguments = filled if accepts(filled, paths) else arguments
        except InvalidArguments:
            continue
    return arguments


def _omitted(given: Any, value: Any, path: Path) -> Iterator[tuple[Path, Any, FieldInfo]]:
    """The path, validated value and declaration of each field that `given` leaves out."""
    if isinstance(value, RootModel):
        value = value.root
    if isinstance(given, list) and isinstance(value, list | tuple | deque):
        for index, pair in enumerate(zip(given, value, strict=False)):
            yield from _omitted(*pair, (*path, index))
    elif isinstance(given, dict) and isinstance(value, dict):
        # Keys may have been converted, and those of a TypedDict put in another order.
        keys = given if given.keys() <= value.keys() else value
        for key, converted in zip(given, keys, strict=False):
            yield from _omitted(given[key], value[converted], (*path, key))
    elif isinstance(given, dict):
        for name, field in _declared_fields(value).items():
            aliases = _keys_of(name, field)
            key = next((key for key in [*aliases, name] if key in given), None)
            if key is not None:
                yield from _omitted(given[key], getattr(value, name), (*path, key))
            elif aliases and not field.is_required():
                yield (*path, aliases[0]), getattr(value, name), field


def _declared_fields(value: Any) -> dict[str, FieldInfo]:
    if fields := getattr(type(value), "__pydantic_fields__", None):
        return dict(fields)
    if dataclasses.is_dataclass(value):
        return {
            field.name: FieldInfo.from_annotated_attribute(Any, field)
            for field in dataclasses.fields(value)
        }
    return {}


def _keys_of(name: str, field: FieldInfo) -> list[str]:
    alias = field.validation_alias or name
    choices = alias.choices if isinstance(alias, AliasChoices) else [alias]
    return [choice for choice in choices if not isinstance(choice, AliasPath)]
