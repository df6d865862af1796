"""One tool: a function, its schemas, and the rules for running it."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal, TypeAlias, TypedDict, Unpack, get_args
from uuid import UUID

from pydantic import BaseModel

from flask_solidloop.content import storable
from flask_solidloop.errors import ConfigurationError, did_you_mean
from flask_solidloop.limits import Limit, in_seconds
from flask_solidloop.mcp.context import CallContext
from flask_solidloop.mcp.defaults import with_model_defaults
from flask_solidloop.mcp.event_loop import awaited
from flask_solidloop.mcp.protocol import Json
from flask_solidloop.mcp.results import tool_result
from flask_solidloop.mcp.schema_walk import decode_strings
from flask_solidloop.mcp.schemas import check_arguments, checked_schema, output_of
from flask_solidloop.mcp.serialization import to_declared_type
from flask_solidloop.mcp.signature import Signature, accepts

IfInterrupted: TypeAlias = Literal["retry", "report", "ask"]
ApprovalRule: TypeAlias = bool | Callable[[dict[str, Any], CallContext], Any]
TextRule: TypeAlias = Callable[[dict[str, Any], CallContext], Any]

DEFAULT_TIMEOUT = 600.0

_HINTS = {
    "read_only": "readOnlyHint",
    "idempotent": "idempotentHint",
    "destructive": "destructiveHint",
    "open_world": "openWorldHint",
}


class ToolOptions(TypedDict, total=False):
    name: str | None
    title: str | None
    description: str | None
    input_schema: dict[str, Any] | None
    timeout: float | timedelta
    requires_approval: ApprovalRule
    preview: TextRule | None
    key: TextRule | None
    if_interrupted: IfInterrupted | None
    limits: Sequence[Limit]
    atomic: bool
    needs_loop: bool
    read_only: bool
    idempotent: bool
    destructive: bool
    open_world: bool


@dataclass(frozen=True, slots=True)
class Policy:
    """How a loop runs one tool."""

    timeout: float
    atomic: bool
    if_interrupted: IfInterrupted | None
    repeatable: bool
    """Whether running it twice is known to be harmless: it is read-only or idempotent."""
    read_only: bool = False
    limits: tuple[Limit, ...] = ()


class Tool:
    """A function with its schema and options. Build one for a toolset that changes at run time.

    Args:
        function: Its type hints and docstring describe it to the model.
        name: What callers call it. By default the function's name.
        description: What it does, for the model. By default the function's docstring.
        input_schema: A JSON Schema to use in place of the one made from the type hints.
        timeout: Seconds that a call in a loop may take; 600 by default.
        requires_approval: `True`, or a function of `(arguments, ctx)`, to have a person approve a
            call first.
        preview: A function of `(arguments, ctx)` that returns what the approver reads. If that
            has changed when the call is to run, it needs approval again.
        key: A function of `(arguments, ctx)` that names the business act, such as "invoice:7".
            Among all loops of a tenant, only one call with a key succeeds.
        if_interrupted: "retry", "report" or "ask": what follows a call whose outcome is unknown.
        limits: Each `Limit` that its calls in loops count against.
        atomic: Turn the tool's own commits into savepoints, so that its writes commit with its
            result.
        needs_loop: Do not offer it to outside clients. Set it on a tool that defers.
        read_only: It changes nothing, so it runs beside other calls, and again after an
            interruption.
        idempotent: Running it twice is harmless, so it runs again after an interruption.
        title: A name for people, which MCP clients show.
        destructive: Tells MCP clients that it may delete or overwrite something.
        open_world: Tells MCP clients that it reaches outside systems.
    """

    def __init__(self, function: Callable[..., Any], **options: Unpack[ToolOptions]) -> None:
        check_options(options, ToolOptions)
        self._signature = signature = Signature(function)
        self.name = options.get("name") or signature.name
        if not re.fullmatch(r"[\w./-]{1,128}", self.name):
            raise ConfigurationError(
                f"{self.name!r} cannot name a tool. Pass name= with letters, digits, '_' and '-'."
            )
        self.description = options.get("description") or signature.description
        self.timeout = checked_timeout(options.get("timeout", DEFAULT_TIMEOUT), self.name)
        self.requires_approval = checked_rule(options.get("requires_approval", False), self.name)
        self._preview, self._key = options.get("preview"), options.get("key")
        for option, rule in ("preview", self._preview), ("key", self._key):
            if rule is not None and not accepts(rule, "arguments", "ctx"):
                raise ConfigurationError(
                    f"{option} of {self.name} must be a function of (arguments, ctx)."
                )
        self.if_interrupted = checked_if_interrupted(options.get("if_interrupted"), self.name)
        self._limits = checked_limits(options.get("limits", ()), self.name)
        self.atomic = options.get("atomic", False)
        self.needs_loop = options.get("needs_loop", False)
        self._is_read_only = bool(options.get("read_only"))
        self._is_repeatable = self._is_read_only or bool(options.get("idempotent"))

        given = options.get("input_schema")
        self._schema_given = given is not None
        self.input_schema = signature.schema if given is None else checked_schema(given, self.name)
        self._output, self._output_schema = output_of(signature.returns)
        hints = {hint: bool(options.get(key)) for key, hint in _HINTS.items() if key in options}
        optional = {
            "title": options.get("title"),
            "outputSchema": self._output_schema,
            "annotations": hints,
        }
        self._listing: Json = {
            "name": self.name,
            "description": self.description,
            "inputSchema": self.input_schema,
            **{key: value for key, value in optional.items() if value},
        }

    def __repr__(self) -> str:
        return f"<Tool {self.name}>"


def listing_of(tool: Tool) -> Json:
    """The tool's entry in the result of `tools/list`."""
    return tool._listing


def policy_of(tool: Tool) -> Policy:
    repeats = tool.if_interrupted, tool._is_repeatable, tool._is_read_only
    return Policy(tool.timeout, tool.atomic, *repeats, tool._limits)


def needs_own_loop(tool: Tool) -> bool:
    """Whether it has rules that only a loop which sees the tool itself can apply."""
    return bool(tool.requires_approval or tool._key)


def preview_of(tool: Tool, arguments: Json, ctx: CallContext) -> str | None:
    if tool._preview is None:
        return None
    text = awaited(tool._preview(validated_arguments(tool, arguments), ctx))
    if not isinstance(text, str):
        raise ConfigurationError(
            f"preview of {tool.name} must return text, not {type(text).__name__}."
        )
    return storable(text)


def business_key_of(tool: Tool, arguments: Json, ctx: CallContext) -> str | None:
    if tool._key is None:
        return None
    key = awaited(tool._key(validated_arguments(tool, arguments), ctx))
    if isinstance(key, bool) or not isinstance(key, str | int | UUID) or not str(key).strip():
        raise ConfigurationError(
            f"key of {tool.name} must return text that names the act, not {key!r:.80}."
        )
    return storable(str(key))


def validated_arguments(tool: Tool, arguments: Any) -> Json:
    """The arguments as the function's own types. Raises `InvalidArguments`."""
    if tool._schema_given:
        arguments = decode_strings(arguments, tool.input_schema)
        check_arguments(tool.input_schema, arguments)
    return tool._signature.validate(arguments)


def arguments_with_defaults(tool: Tool, arguments: Json) -> Json:
    """The arguments as JSON, with the function's defaults written out."""

    def parse(filled: Json) -> BaseModel:
        if tool._schema_given:
            check_arguments(tool.input_schema, filled)
        return tool._signature.parse(filled)

    for schema in tool.input_schema, tool._signature.schema:
        arguments = decode_strings(arguments, schema)
    return with_model_defaults(arguments, parse)


def run_tool(tool: Tool, arguments: Any, ctx: CallContext) -> Json:
    """Validate the arguments, call the function, and return the result of `tools/call`."""
    value = tool._signature.call(validated_arguments(tool, arguments), ctx)
    if tool._output is None:
        return tool_result(value)
    structured = to_declared_type(tool._output, value)
    result = tool_result(structured)
    return result | {"structuredContent": structured} if tool._output_schema else result


def check_options(options: Any, declared: type) -> None:
    """Refuse an unknown option, so that a mistyped `requires_approval` is not ignored."""
    for name in options.keys() - declared.__annotations__.keys():
        advice = did_you_mean(name, declared.__annotations__)
        raise ConfigurationError(f"There is no option {name!r}. {advice}")


def checked_rule(rule: ApprovalRule, owner: str) -> ApprovalRule:
    if callable(rule) and not accepts(rule, "arguments", "ctx"):
        raise ConfigurationError(
            f"requires_approval of {owner} must be a function of (arguments, ctx)."
        )
    return rule


def checked_timeout(span: Any, owner: str) -> float:
    seconds = in_seconds(span)
    if not isinstance(seconds, int | float) or not 0 < seconds < float("inf"):
        raise ConfigurationError(f"The timeout of {owner} is {seconds!r}. Give seconds above 0.")
    return float(seconds)


def checked_if_interrupted(choice: IfInterrupted | None, owner: str) -> IfInterrupted | None:
    if choice is not None and choice not in get_args(IfInterrupted):
        advice = did_you_mean(str(choice), get_args(IfInterrupted))
        raise ConfigurationError(f"if_interrupted of {owner} cannot be {choice!r}. {advice}")
    return choice


def checked_limits(limits: Any, owner: str) -> tuple[Limit, ...]:
    if not isinstance(limits, list | tuple) or not all(isinstance(each, Limit) for each in limits):
        raise ConfigurationError(f"The limits of {owner} must be a list of Limits.")
    if any(each.tokens is not None or each.cost is not None for each in limits):
        raise ConfigurationError(
            f"The calls of {owner} have no tokens or cost. Limit their concurrent= or requests=."
        )
    return tuple(limits)
