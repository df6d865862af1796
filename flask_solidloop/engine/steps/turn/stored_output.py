"""Stores a validated answer as JSON, and rebuilds it without running its validators again.

A value of a type that JSON lacks is stored as `{"type": its class's name, "value": ...}`. It is
rebuilt with the class of that name among those that the output type mentions today.
"""

from contextlib import suppress
from dataclasses import fields, is_dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import lru_cache
from math import isfinite
from typing import Any, get_args, get_origin, get_type_hints
from uuid import UUID

from pydantic import BaseModel, PydanticUserError, Secret, SecretStr, TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python

_COLLECTIONS = {kind.__name__: kind for kind in (tuple, set, frozenset)}
_SCALARS = (float, bytes, Decimal, UUID, date, datetime, time, timedelta)


def dump(value: Any) -> Any:
    kind = type(value)
    if value is None or kind in (str, int, bool) or (kind is float and isfinite(value)):
        return value
    if kind is list:
        return [dump(item) for item in value]
    if isinstance(value, BaseModel):
        content = {name: dump(item) for name, item in value}
        return {"type": kind.__name__, "value": content, "set": sorted(value.model_fields_set)}
    if is_dataclass(value):
        named = {each.name: dump(getattr(value, each.name)) for each in fields(value)}
        return {"type": kind.__name__, "value": named}
    if isinstance(value, dict):
        return {"type": "dict", "value": [[dump(key), dump(item)] for key, item in value.items()]}
    if isinstance(value, tuple | set | frozenset):
        return {"type": kind.__name__, "value": [dump(item) for item in value]}
    plain = value.get_secret_value() if isinstance(value, Secret | SecretStr) else value
    plain = str(value) if kind is float else to_jsonable_python(plain, serialize_unknown=True)
    return {"type": kind.__name__, "value": plain}


def load(stored: Any, annotation: Any) -> Any:
    if isinstance(stored, list):
        return [load(item, annotation) for item in stored]
    if not isinstance(stored, dict):
        return stored
    name, value = stored["type"], stored["value"]
    if name == "dict":
        return {load(key, annotation): load(item, annotation) for key, item in value}
    if name in _COLLECTIONS:
        return _COLLECTIONS[name](load(value, annotation))
    classes = _classes_in(annotation)
    kind = next((each for each in (*classes, *_SCALARS) if each.__name__ == name), None)
    if "set" in stored:
        models = [each for each in classes if issubclass(each, BaseModel)]
        return _model(kind or next(iter(models), None), value, set(stored["set"]))
    if kind and is_dataclass(kind):
        instance, hints = object.__new__(kind), get_type_hints(kind)
        for field, item in value.items():
            object.__setattr__(instance, field, load(item, hints.get(field)))
        return instance
    if kind and issubclass(kind, tuple):  # A named tuple.
        return tuple.__new__(kind, load(value, annotation))
    with suppress(ValidationError, PydanticUserError):  # An enum may have lost this member.
        return _adapter(kind).validate_python(value) if kind else value
    return value


def _model(kind: type[Any] | None, content: dict[str, Any], were_set: set[str]) -> Any:
    """A field that has been added since has its default if that is a constant, or else `None`."""
    if kind is None:
        return {name: load(item, None) for name, item in content.items()}
    instance = kind.model_construct(were_set & kind.model_fields.keys())
    for name, field in kind.model_fields.items():
        if name in content:
            vars(instance)[name] = load(content[name], field.annotation)
        elif field.is_required() or field.default_factory not in (None, list, dict, set):
            vars(instance)[name] = None
    if instance.model_extra is not None:
        extra = (name for name in content if name not in kind.model_fields)
        instance.model_extra.update({name: load(content[name], None) for name in extra})
    return instance


def _classes_in(annotation: Any) -> list[type[Any]]:
    """Those that it names itself, and not those of a model's fields."""
    annotation = getattr(annotation, "__value__", annotation)  # A type alias.
    if get_origin(annotation):
        members = [get_origin(annotation), *get_args(annotation)]
        return [kind for member in members for kind in _classes_in(member)]
    if isinstance(annotation, type) and hasattr(annotation, "__total__"):  # A TypedDict.
        return [kind for hint in get_type_hints(annotation).values() for kind in _classes_in(hint)]
    return [annotation if isinstance(annotation, type) else type(annotation)]


@lru_cache(maxsize=256)
def _adapter(kind: type[Any]) -> TypeAdapter[Any]:
    return TypeAdapter(kind)
