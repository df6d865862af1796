"""Reads what people type into the admin, and makes a form from a tool's schema."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from flask import abort, request

from flask_solidloop import exact_json
from flask_solidloop.content import storable
from flask_solidloop.limits import Budget
from flask_solidloop.mcp.protocol import Json, member

MAX_FIELDS = 100
ANY = "text or JSON"

# A browser sends a number as it was typed: `.5`, `007`, `1e6`.
_NUMBER = re.compile(r"-?(\d{1,30}(\.\d{0,30})?|\.\d{1,30})(e[-+]?\d{1,2})?", re.ASCII | re.I)


def typed(name: str) -> str:
    """The text of a form's field, with the browser's CR LF as plain line breaks."""
    return storable(request.form.get(name, "")).replace("\r\n", "\n")


@contextmanager
def checking() -> Iterator[None]:
    """Show a `ValueError` from the public API as a problem with what was typed."""
    try:
        yield
    except ValueError as error:
        abort(400, str(error))


def json_value(text: str, what: str) -> Any:
    try:
        return exact_json.loads(text)
    except ValueError as error:
        abort(400, f"{what} must be JSON: {error}.")


def json_object(text: str, what: str) -> Json:
    value = json_value(text, what)
    if not isinstance(value, dict):
        abort(400, f'{what} must be a JSON object, such as {{"number": 42}}.')
    return value


def budget() -> Budget | None:
    """`None` if the form has no budget in it. An empty field stays as it is."""
    if "tokens" not in request.form:
        return None
    tokens, cost, seconds = map(_amount, ("tokens", "cost", "seconds"))
    if tokens and (tokens != int(tokens) or str(tokens).endswith(".000")):
        abort(400, "The budget's tokens must be a whole number with no separator, such as 20000.")
    return Budget(
        tokens=None if tokens is None else int(tokens),
        cost=cost,
        seconds=None if seconds is None else float(seconds),
    )


def _amount(name: str) -> Decimal | None:
    if not (text := typed(name).strip()):
        return None
    if not _NUMBER.fullmatch(text) or text.startswith("-"):
        abort(400, f"The budget's {name} must be a plain number such as 1500 or 2.5, or empty.")
    return Decimal(text)


@dataclass(frozen=True)
class Field:
    name: str
    kind: str
    """A JSON Schema type, or `ANY`. Every other kind but `string` is typed as JSON."""
    is_required: bool
    about: str
    choices: list[str]


def fields_of(schema: Json) -> list[Field]:
    """The form fields for a tool's schema. A server wrote it, so it may have any shape."""
    required = schema.get("required")
    fields = []
    for name in list(member(schema, "properties"))[:MAX_FIELDS]:
        own = member(schema["properties"], name)
        inner = _sole_option(own)
        inner = (
            member(schema.get("$defs"), str(inner.get("$ref")).removeprefix("#/$defs/")) or inner
        )
        kinds = _types(inner)
        kind = kinds[0] if len(kinds) == 1 else ANY if "string" in kinds or not kinds else "JSON"
        listed = [True, False] if kind == "boolean" else inner.get("enum")
        choices = [
            each if kind == "string" else json.dumps(each)
            for each in (listed if isinstance(listed, list) else [])
            if each is not None
        ]
        is_required = isinstance(required, list) and name in required
        fields.append(Field(name, kind, is_required, str(own.get("description", "")), choices))
    return fields


def arguments_for(schema: Json) -> Json:
    """An optional field that is left empty is left out. The server checks the rest."""
    if whole := typed("json").strip():
        return json_object(whole, "The arguments")
    arguments: Json = {}
    for field in fields_of(schema):
        text = typed(f"field.{field.name}")
        if field.kind == "string" and (text or field.is_required):
            arguments[field.name] = text
        elif field.kind in ("integer", "number") and _NUMBER.fullmatch(text):
            number = Decimal(text)
            arguments[field.name] = (
                int(number) if number == int(number) else exact_json.parse_float(str(number))
            )
        elif field.kind == ANY and text:
            arguments[field.name] = _json_or_text(text)
        elif text.strip():
            arguments[field.name] = json_value(text, field.name)
    return arguments


def _json_or_text(text: str) -> Any:
    try:
        return exact_json.loads(text)
    except ValueError:
        return text


def _types(schema: Json) -> list[str]:
    """Those that it allows besides null, by a list of types or of options."""
    options = schema.get("anyOf")
    found: list[Any] = []
    for option in options if isinstance(options, list) else [schema]:
        given = (
            option.get("type", "JSON" if option is not schema else [])
            if isinstance(option, dict)
            else []
        )
        found += given if isinstance(given, list) else [given]
    return [kind for kind in dict.fromkeys(map(str, found)) if kind != "null"]


def _sole_option(schema: Json) -> Json:
    """The schema of `X`, given that of `X | None`."""
    options = schema.get("anyOf")
    real = [o for o in options if o != {"type": "null"}] if isinstance(options, list) else []
    return real[0] if len(real) == 1 and isinstance(real[0], dict) else schema
