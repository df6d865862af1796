"""A question's schema as the fields of a form, and what was typed in them as an answer."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from flask_solidloop import exact_json
from flask_solidloop.mcp.protocol import Json, member
from flask_solidloop.mcp.results import as_text

WHOLE = ""
"""The name of the only field, if the answer is no object."""
_YES_OR_NO = {"yes": True, "y": True, "true": True, "no": False, "n": False, "false": False}
_NUMBER = re.compile(r"([+-]?)(?=\.?[0-9])0*+([0-9]*)(\.[0-9]*)?")
"""Also as people type it and JSON does not take it: 007, .5 or +3."""


@dataclass(frozen=True, slots=True)
class Field:
    name: str
    label: str
    kind: str
    """`text`, `date`, `integer`, `number`, `boolean`, `choice`, or `json` for anything else."""
    is_required: bool
    choices: list[Any]
    description: str
    default: str

    @property
    def options(self) -> list[str]:
        """What may be chosen, as text."""
        return ["yes", "no"] if self.kind == "boolean" else [*map(as_text, self.choices)]


def fields_of(schema: Json) -> list[Field]:
    root = resolved(schema, schema)
    if "properties" not in root:
        return [_field(WHOLE, root, is_required=True)]
    return [
        _field(name, resolved(each, schema), name in root.get("required", ()))
        for name, each in member(root, "properties").items()
    ]


def answer_from(fields: list[Field], typed: Mapping[str, str]) -> Any:
    """What cannot be read as its field's type stays text, for the schema to refuse by name."""
    texts = {field.name: typed.get(field.name, "").strip() for field in fields}
    values = {f.name: _value(f, texts[f.name]) for f in fields if texts[f.name]}
    if [field.name for field in fields] != [WHOLE]:
        return values
    if not values:
        raise ValueError("The answer is empty. Give one, or decline the question.")
    return values[WHOLE]


def _value(field: Field, text: str) -> Any:
    if field.kind == "boolean":
        return _YES_OR_NO.get(text.lower(), text)
    if field.kind == "choice":
        known = dict(zip(field.options, field.choices, strict=True))
        folded = {option.casefold(): choice for option, choice in known.items()}
        return known.get(text, folded.get(text.casefold(), text))
    if field.kind in ("integer", "number") and (typed := _NUMBER.fullmatch(text)):
        sign, whole, fraction = typed.groups("")
        text = sign.strip("+") + (whole or "0") + fraction.rstrip(".")
    try:
        return text if field.kind in ("text", "date") else exact_json.loads(text)
    except (ValueError, RecursionError):
        return text


def _field(name: str, schema: Json, is_required: bool) -> Field:
    kind = schema.get("type")
    choices = [schema["const"]] if "const" in schema else schema.get("enum")
    choices = choices or [each["const"] for each in schema.get("oneOf", ()) if "const" in each]
    if choices:
        kind = "choice"
    elif kind == "string":
        kind = "date" if schema.get("format") == "date" else "text"
    elif kind not in ("integer", "number", "boolean"):
        kind = "json"
    label = str(schema.get("title") or name.replace("_", " ").capitalize()) if name else ""
    default = schema.get("default")
    default = ("no", "yes")[default] if isinstance(default, bool) else default
    description, shown = str(schema.get("description", "")), "" if default is None else default
    return Field(name, label, kind, is_required, choices, description, as_text(shown))


def resolved(schema: Any, root: Json) -> Json:
    """With its definition written out. Of a union, its text, or its one type besides null."""
    if not isinstance(schema, dict):
        return {}
    types = [each for each in schema.get("anyOf", ()) if each != {"type": "null"}]
    texts = [each for each in types if isinstance(each, dict) and each.get("type") == "string"]
    chosen = next(iter(texts or (types if len(types) == 1 else ())), {})
    schema = (chosen if isinstance(chosen, dict) else {}) | schema
    defined = member(member(root, "$defs"), str(schema.get("$ref", "")).rpartition("/")[2])
    return {**defined, "title": None, **schema}
