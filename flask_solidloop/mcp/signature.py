"""A Python function, seen from outside: its description, its schema, and a checked call."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from inspect import Parameter
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

import docstring_parser
from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, create_model
from pydantic.fields import FieldInfo

from flask_solidloop.errors import ConfigurationError
from flask_solidloop.mcp.context import CallContext
from flask_solidloop.mcp.event_loop import awaited
from flask_solidloop.mcp.protocol import Json
from flask_solidloop.mcp.schema_walk import decode_strings
from flask_solidloop.mcp.schemas import InvalidArguments, SchemaWithoutTitles
from flask_solidloop.mcp.validation import validate


class Signature:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.name: str = getattr(function, "__name__", type(function).__name__)
        try:
            declared = inspect.signature(
                function, eval_str=True, locals={"CallContext": CallContext}
            )
        except NameError as error:
            raise ConfigurationError(
                f"The type hints of {self.name} cannot be read: {error}. "
                "Define or import that type at the top of the module, above the function."
            ) from None
        self.returns = declared.return_annotation
        self.description, notes = _read_docstring(getattr(function, "func", function))

        self._bound = frozenset(_bound_names(function))
        parameters = [p for p in declared.parameters.values() if p.name not in self._bound]
        if any(p.kind in (p.POSITIONAL_ONLY, p.VAR_POSITIONAL) for p in parameters):
            raise ConfigurationError(
                f"{self.name} is called with named arguments. Remove its *args or its '/'."
            )
        for p in parameters:
            if p.name in ("ctx", "self") and p.annotation is p.empty:
                advice = (
                    "Annotate it: ctx: CallContext" if p.name == "ctx" else "Pass a bound method"
                )
                raise ConfigurationError(
                    f"The model would be asked for the {p.name!r} of {self.name}. {advice}."
                )
        self._contexts = [p.name for p in parameters if _is_context(p.annotation)]
        self.takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        named = [p for p in parameters if p.kind != p.VAR_KEYWORD and p.name not in self._contexts]
        # Numbered fields under aliases, since a parameter may be called `json` or `model_config`.
        self._names = {f"p{index}": p.name for index, p in enumerate(named)}
        fields: Json = {key: _field(p, notes) for key, p in zip(self._names, named, strict=True)}
        config = ConfigDict(extra="allow" if self.takes_any else "forbid")
        try:
            self._model = create_model(self.name, __config__=config, **fields)
            self.schema = self._model.model_json_schema(schema_generator=SchemaWithoutTitles)
        except PydanticUserError as error:
            raise ConfigurationError(
                f"A parameter of {self.name} has a type that JSON cannot carry. Take plain values, "
                f"such as a row's id, or a Pydantic model. {error.message.splitlines()[0]}"
            ) from None
        del self.schema["title"]

    def validate(self, arguments: Any) -> Json:
        """The arguments as the function's types, with its defaults filled in."""
        values = self.parse(decode_strings(arguments, self.schema))
        named = {name: values.__dict__[key] for key, name in self._names.items()}
        return (values.model_extra or {}) | named

    def parse(self, arguments: Any) -> BaseModel:
        values = validate(self._model, self.schema, arguments)
        if taken := (self._bound | set(self._names.values())) & set(values.model_extra or ()):
            raise InvalidArguments(([name], "Extra inputs are not permitted") for name in taken)
        return values

    def call(self, validated: Json, ctx: CallContext) -> Any:
        return awaited(self.function(**validated | dict.fromkeys(self._contexts, ctx)))


def accepts(function: Callable[..., Any], *arguments: str) -> bool:
    """Whether it can be called with this many arguments."""
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError:
        return False
    return True


def _is_context(annotation: Any) -> bool:
    if get_origin(annotation) in (Union, UnionType, Annotated):
        return any(map(_is_context, get_args(annotation)))
    return inspect.isclass(annotation) and CallContext in annotation.__mro__


def _bound_names(function: Any) -> Iterator[str]:
    """The parameters that a `functools.partial` has fixed, also one behind a decorator."""
    if isinstance(function, partial):
        yield from function.keywords
        yield from list(inspect.signature(function.func).parameters)[: len(function.args)]
        yield from _bound_names(function.func)
    elif hasattr(function, "__wrapped__"):
        yield from _bound_names(function.__wrapped__)


def _field(parameter: Parameter, notes: dict[str, str]) -> tuple[Any, Any]:
    annotation = Any if parameter.annotation is Parameter.empty else parameter.annotation
    default: Any = ... if parameter.default is Parameter.empty else parameter.default
    own = FieldInfo.from_annotated_attribute(annotation, default)
    field: Json = {} if own.validation_alias else {"alias": parameter.name}
    if note := notes.get(parameter.name):
        field["description"] = note
    return Annotated[annotation, Field(**field)], default


def _read_docstring(function: Callable[..., Any]) -> tuple[str, dict[str, str]]:
    """The description, and the note on each parameter, in Google, NumPy or Sphinx style."""
    text = inspect.getdoc(function) or ""
    parsed = docstring_parser.parse(text)
    if not parsed.params:
        return text, {}
    sections = [
        f"{section.args[0].capitalize()}: {section.description}"
        for section in parsed.meta
        if section.description and section not in parsed.params
    ]
    description = "\n\n".join([(parsed.description or "").strip(), *sections]).strip()
    return description, {p.arg_name: p.description or "" for p in parsed.params}
