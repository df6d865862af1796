"""A question as MCP's `elicitation/create`, whose schema is one object of plain fields."""

from typing import Any

from flask_solidloop.errors import ConfigurationError
from flask_solidloop.mcp.protocol import Json, member
from flask_solidloop.mcp.question_form import resolved
from flask_solidloop.mcp.questions import Question
from flask_solidloop.mcp.results import as_text

METHOD = "elicitation/create"
CAPABILITY: Json = {"elicitation": {"form": {}}}
ANSWER = "answer"
"""The name of the only field, where the answer is no object."""

_FORMATS = ("date", "date-time", "email", "uri")
_NUMBER = (int, float)
_KEYWORDS: dict[str, dict[str, tuple[type, ...]]] = {
    "string": {"default": (str,), "minLength": (int,), "maxLength": (int,)},
    "integer": {"default": (int,), "minimum": _NUMBER, "maximum": _NUMBER},
    "number": {"default": _NUMBER, "minimum": _NUMBER, "maximum": _NUMBER},
    "boolean": {"default": (bool,)},
    "array": {"default": (list,), "minItems": (int,), "maxItems": (int,)},
}


def shows_forms(capabilities: Json) -> bool:
    """A client that names no mode has forms."""
    modes = capabilities.get("elicitation")
    return isinstance(modes, dict) and ("form" in modes or "url" not in modes)


def params_of(question: Question) -> Json:
    try:
        schema = flat_schema(question.schema)
    except ValueError as error:
        raise ConfigurationError(f"An MCP client cannot be asked that: {error}") from None
    message = "\n\n".join(filter(None, [question.error, question.message]))
    return {"message": message, "requestedSchema": schema}


def answer_in(result: Json, question: Question) -> Json | None:
    """A client's result as an entry of `answers`. `None` if it is no result of an elicitation."""
    if result.get("action") in ("decline", "cancel"):
        return {"message": question.message, "unanswered": "The user did not answer the question."}
    if result.get("action") != "accept":
        return None
    content = member(result, "content")
    values = {
        name: _as_declared(content[name], field, question.schema)
        for name, field in _fields(question.schema).items()
        if name in content
    }
    is_object = "properties" in resolved(question.schema, question.schema)
    return {"message": question.message, "value": values if is_object else values.get(ANSWER)}


def flat_schema(schema: Json) -> Json:
    """With only what the protocol allows. Raises `ValueError` if a field cannot be put so."""
    fields, root = _fields(schema), resolved(schema, schema)
    required = root.get("required") if "properties" in root else [ANSWER]
    return {
        "type": "object",
        "properties": {name: _flat(name, field, schema) for name, field in fields.items()},
        "required": [name for name in fields if isinstance(required, list) and name in required],
    }


def _fields(schema: Json) -> dict[str, Json]:
    if "properties" not in (root := resolved(schema, schema)):
        return {ANSWER: root}
    return {name: resolved(each, schema) for name, each in member(root, "properties").items()}


def _flat(name: str, field: Json, root: Json) -> Json:
    kind, flat = field.get("type"), _choices(field, "oneOf")
    if flat:
        kind, default = "string", field.get("default")
        field = field | {"default": None if default is None else as_text(default)}
    elif kind == "array" and (items := _choices(resolved(field.get("items"), root), "anyOf")):
        flat = {"items": items | ({"type": "string"} if "enum" in items else {})}
        if isinstance(field.get("default"), list):
            field = field | {"default": [*map(as_text, field["default"])]}
    elif kind not in ("string", "integer", "number", "boolean"):
        raise ValueError(f"{name!r:.60} is no text, number, boolean, choice or list of choices.")
    elif kind == "string" and field.get("format") in _FORMATS:
        flat = {"format": field["format"]}
    allowed = _KEYWORDS[str(kind)] | {"title": (str,), "description": (str,)}
    kept = {key: field[key] for key, types in allowed.items() if type(field.get(key)) in types}
    return {"type": kind, **kept, **flat}


def _choices(field: Json, titled: str) -> Json:
    """The keywords of a choice, whose values are text. `titled` is that of one with titles."""
    if not (values := [*map(as_text, _values(field))]):
        return {}
    if options := _options(field):
        titles = (
            str(each.get("title") or value) for each, value in zip(options, values, strict=True)
        )
        return {titled: [{"const": v, "title": t} for v, t in zip(values, titles, strict=True)]}
    names = field.get("enumNames")
    return {"enum": values} | ({"enumNames": [*map(str, names)]} if isinstance(names, list) else {})


def _options(field: Json) -> list[Json]:
    listed = field.get("oneOf") or field.get("anyOf")
    is_choice = isinstance(listed, list) and all(
        isinstance(e, dict) and "const" in e for e in listed
    )
    return list(listed or ()) if is_choice else []


def _values(field: Json) -> list[Any]:
    plain = [field["const"]] if "const" in field else field.get("enum")
    listed = [each["const"] for each in _options(field)] or plain
    return [each for each in listed if each is not None] if isinstance(listed, list) else []


def _as_declared(value: Any, field: Json, root: Json) -> Any:
    """The choice "1" of a `Literal[1, 2]` is 1 again."""
    if isinstance(value, list):
        return [_as_declared(each, resolved(field.get("items"), root), root) for each in value]
    return next((each for each in _values(field) if as_text(each) == value), value)
