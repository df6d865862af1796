"""Converts what a tool returns to JSON data: all of it, or not at all."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set, ValuesView
from numbers import Number
from typing import Any

from pydantic import BaseModel, TypeAdapter
from pydantic_core import to_jsonable_python

from flask_solidloop.content import Attachment, storable
from flask_solidloop.exact_json import LongNumber

_NOT_FINITE = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}


class UnsendableResult(TypeError):
    """The tool has run, but JSON cannot carry its result. The text is safe to show a caller."""


def to_plain(value: Any) -> Any:
    """Dicts, lists, strings and numbers only. NaN and infinity become strings."""
    if isinstance(value, Attachment):
        raise _unsendable(value, "Return it alone, or in a list of text and attachments.")
    if isinstance(value, LongNumber) or value is None or type(value) in (bool, int):
        return value
    if type(value) is str:
        return storable(value)
    if type(value) is float:
        return value if math.isfinite(value) else _NOT_FINITE[repr(value)]
    if hasattr(value, "_asdict"):  # A named tuple, or a row of a query.
        return to_plain(value._asdict())
    if isinstance(value, Mapping):
        return {_key(key): to_plain(item) for key, item in value.items()}
    if is_collection(value):
        return [to_plain(item) for item in value]
    if dataclasses.is_dataclass(value) and not hasattr(value, "__pydantic_serializer__"):
        return {f.name: to_plain(getattr(value, f.name)) for f in dataclasses.fields(value)}
    try:
        plain = to_jsonable_python(value, fallback=_unknown)
    except UnicodeError:
        raise _unsendable(value, "Return text, or bytes as an Image or a Document.") from None
    # Pydantic hands a subclass of these back as it is.
    exact = next((kind for kind in (str, float, int) if isinstance(value, kind)), None)
    return to_plain(exact(plain) if exact else plain)


def to_declared_type(adapter: TypeAdapter[Any], value: Any) -> Any:
    """The fields that a tool's return type names, picked from `value`, as JSON data."""
    value = adapter.validate_python(value, from_attributes=True, by_name=True)
    # Pydantic would write null for these, which is another value, and breaks the outputSchema.
    if _has_nan(adapter.dump_python(value)):
        raise UnsendableResult("The result holds a NaN or an infinity, which JSON has no form for.")
    return to_plain(adapter.dump_python(value, mode="json", by_alias=True, fallback=_unknown))


def is_collection(value: Any) -> bool:
    """Whether iterating gives the whole of it. A DataFrame gives only its column names."""
    if isinstance(value, str | bytes | bytearray | BaseModel):
        return False
    is_query = isinstance(value, Iterable) and hasattr(type(value), "statement")
    return is_query or isinstance(value, Sequence | Set | ValuesView | Iterator)


def _unknown(value: Any) -> Any:
    if isinstance(value, Mapping) or hasattr(value, "_asdict") or is_collection(value):
        return to_plain(value)
    if hasattr(value, "tolist") and not hasattr(value, "keys"):  # NumPy's, but no pandas Series.
        return to_plain(value.tolist())
    if hasattr(value, "__html__") or isinstance(value, Number):  # A lazy translation, a Fraction.
        return str(value)
    fix = "Return a dict or a list, or annotate the return type with a Pydantic model."
    raise _unsendable(value, fix)


def _key(key: Any) -> Any:
    plain = to_plain(key)
    return ",".join(map(str, plain)) if isinstance(plain, list) else plain


def _has_nan(value: Any) -> bool:
    if isinstance(value, dict | list | tuple | set | frozenset):
        return any(map(_has_nan, value.values() if isinstance(value, dict) else value))
    return isinstance(value, float) and not math.isfinite(value)


def _unsendable(value: Any, fix: str) -> UnsendableResult:
    return UnsendableResult(f"A {type(value).__name__} cannot be sent as JSON. {fix}")
