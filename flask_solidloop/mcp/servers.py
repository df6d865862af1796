"""The entries of `Agent.mcps`: where a server is, and what an agent may do with it."""

from __future__ import annotations

import inspect
import logging
import os
import re
import shlex
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal, TypedDict, Unpack

import httpx

from flask_solidloop.errors import ConfigurationError, did_you_mean
from flask_solidloop.mcp.context import CallContext
from flask_solidloop.mcp.defaults import with_schema_defaults
from flask_solidloop.mcp.event_loop import awaited
from flask_solidloop.mcp.http import HttpChannel
from flask_solidloop.mcp.offers import OfferedTool, offered
from flask_solidloop.mcp.protocol import Json
from flask_solidloop.mcp.schemas import InvalidArguments, check_remote_arguments
from flask_solidloop.mcp.stdio import StdioChannel
from flask_solidloop.mcp.tool import (
    DEFAULT_TIMEOUT,
    ApprovalRule,
    IfInterrupted,
    Tool,
    check_options,
    checked_if_interrupted,
    checked_rule,
    checked_timeout,
)
from flask_solidloop.mcp.toolset import BaseToolset
from flask_solidloop.mcp.transport import Channel, DirectChannel, Transport
from flask_solidloop.redaction import Redactor

__all__ = [
    "HttpServer",
    "McpServer",
    "Policy",
    "StdioServer",
    "Transport",
    "as_server",
]

logger = logging.getLogger("flask_solidloop")


class ServerOptions(TypedDict, total=False):
    prefix: str | None
    tools: Collection[str] | None
    required_tools: Collection[str]
    requires_approval: ApprovalRule | Collection[str]
    if_interrupted: IfInterrupted | None
    timeout: float | timedelta
    initialize_params: dict[str, Any] | None
    trusted: bool
    stateless: bool


@dataclass(frozen=True, slots=True)
class Policy:
    """How a loop runs one tool."""

    timeout: float
    atomic: bool
    if_interrupted: IfInterrupted | None
    repeatable: bool
    """Whether running it twice is known to be harmless: it is read-only or idempotent."""
    read_only: bool = False


class McpServer:
    """A toolset or your own `Transport`, with options. These use the server's own tool names."""

    _kind: Literal["in_process", "http", "stdio", "custom"]

    def __init__(self, name: str, transport: Transport, **options: Unpack[ServerOptions]) -> None:
        if not hasattr(transport, "deliver") or isinstance(transport, type):
            raise ConfigurationError(
                f"The transport of {name!r} must be a Toolset, or an object with deliver(message, "
                "ctx). For a URL use HttpServer, and for a command StdioServer."
            )
        self._configure(name, options)
        self._transport = transport
        self._toolset = transport if isinstance(transport, BaseToolset) else None
        self._kind = "custom" if self._toolset is None else "in_process"

    def _configure(self, name: str, options: ServerOptions) -> None:
        check_options(options, ServerOptions)
        if not isinstance(name, str) or not name.strip():
            raise ConfigurationError(f"{type(self).__name__} takes a name first, such as 'docs'.")
        self.name = name
        self.timeout = checked_timeout(options.get("timeout", 60), name)
        self.initialize_params = options.get("initialize_params")
        self._is_trusted = bool(options.get("trusted"))
        self._is_stateless = bool(options.get("stateless"))
        self._toolset = None
        self._timeout_given = "timeout" in options
        self._prefix = options.get("prefix") or ""
        allowed = options.get("tools")
        self._allowed = None if allowed is None else _names(allowed)
        self._required = _names(options.get("required_tools", ()))
        self._if_interrupted = checked_if_interrupted(options.get("if_interrupted"), name)
        rule = options.get("requires_approval", False)
        self._guarded = _names(rule) if isinstance(rule, Collection) else frozenset()
        self._rule = False if isinstance(rule, Collection) else checked_rule(rule, name)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    def _offer(self, listed: Sequence[Json]) -> list[OfferedTool]:
        """Of the tools that the server listed, those that the model gets."""
        by_name = {tool["name"]: tool for tool in listed}
        # A guard on a name that is mistyped, or that the server has changed, would guard nothing.
        for option, names in (
            ("required_tools", self._required),
            ("requires_approval", self._guarded),
        ):
            for name in sorted(names - by_name.keys()):
                raise ConfigurationError(
                    f"The server {self.name!r} has no tool {name!r}, which its {option} names. "
                    f"{did_you_mean(name, by_name)}"
                )
        for name in sorted((self._allowed or frozenset()) - by_name.keys()):
            advice = did_you_mean(name, by_name)
            logger.warning("The server %r has no tool %r to allow. %s", self.name, name, advice)
        offers = (offered(tool, self._prefix) for tool in by_name.values())
        return list(filter(self._allows, offers))

    def _allows(self, tool: OfferedTool) -> bool:
        name = tool.remote_name
        return self._allowed is None or name in self._allowed or name in self._required

    def _policy(self, tool: OfferedTool, ctx: CallContext) -> Policy:
        if self._toolset is None:
            # The annotations are the server's own word, which counts only if the host says so.
            repeatable = self._is_trusted and tool.is_repeatable
            read_only = self._is_trusted and tool.is_read_only
            return Policy(self.timeout, False, self._if_interrupted, repeatable, read_only)
        local = self._local(tool, ctx)
        if local is None:
            return Policy(DEFAULT_TIMEOUT, False, self._if_interrupted, True)
        timeout = min(local.timeout, self.timeout) if self._timeout_given else local.timeout
        if_interrupted = local.if_interrupted or self._if_interrupted
        return Policy(
            timeout, local.atomic, if_interrupted, local._is_repeatable, local._is_read_only
        )

    def _may_leave_state(self, tool: OfferedTool) -> bool:
        """Whether later calls may rely on something that this one leaves in its session."""
        is_read_only = self._is_trusted and tool.is_read_only
        return self._toolset is None and not self._is_stateless and not is_read_only

    def _argument_errors(self, tool: OfferedTool, arguments: Any, ctx: CallContext) -> str | None:
        try:
            if local := self._local(tool, ctx):
                local._validate(arguments)
            else:
                check_remote_arguments(tool.input_schema, tool.decoded(arguments))
        except InvalidArguments as error:
            return str(error)
        return None

    def _with_defaults(self, tool: OfferedTool, arguments: Json, ctx: CallContext) -> Json:
        """Valid arguments, with today's defaults written out wherever JSON can carry them."""
        if local := self._local(tool, ctx):
            return local._with_defaults(arguments)
        return with_schema_defaults(tool.decoded(arguments), tool.input_schema)

    def _needs_approval(self, tool: OfferedTool, arguments: Json, ctx: CallContext) -> bool:
        """Whether the tool's own rule or the server's asks for it. Neither waives the other's."""
        local = self._local(tool, ctx)
        own = local.requires_approval if local else False
        rules = [rule for rule in (tool.remote_name in self._guarded, self._rule, own) if rule]
        if not rules:
            return False
        try:
            validated = (
                local._validate(arguments) if local else self._with_defaults(tool, arguments, ctx)
            )
        except InvalidArguments:
            return True
        return any(awaited(rule(validated, ctx)) if callable(rule) else True for rule in rules)

    def _local(self, tool: OfferedTool, ctx: CallContext) -> Tool | None:
        return None if self._toolset is None else self._toolset.find_tool(tool.remote_name, ctx)

    def _channel(self, ctx: CallContext) -> Channel:
        return DirectChannel(
            self._transport, Redactor("", {}, settings=self.initialize_params), ctx
        )


class HttpServer(McpServer):
    """A server at a URL. `token` may be a function, of nothing or of the `CallContext`."""

    _kind = "http"

    def __init__(
        self,
        name: str,
        url: str,
        *,
        token: str | Callable[[], str | None] | Callable[[CallContext], str | None] | None = None,
        headers: Mapping[str, str] | None = None,
        **options: Unpack[ServerOptions],
    ) -> None:
        self._configure(name, options)
        self._url = str(url).strip()
        try:
            address = httpx.URL(self._url)
        except httpx.InvalidURL:
            address = httpx.URL()
        if address.scheme not in ("http", "https") or not address.host:
            raise ConfigurationError(f"The URL of {name!r} must be like https://example.com/mcp.")
        self._token = token
        self._headers = {key.lower(): self._header(key, v) for key, v in (headers or {}).items()}

    def _channel(self, ctx: CallContext) -> Channel:
        token: Any = self._token
        if callable(token):
            parameters = inspect.signature(token).parameters.values()
            wants = any(p.default is p.empty and p.kind < p.VAR_POSITIONAL for p in parameters)
            token = awaited(token(ctx) if wants else token())
        headers = dict(self._headers)
        if token:
            bare = re.sub(r"(?i)^bearer\s+", "", self._header("Authorization", token))
            headers["authorization"] = f"Bearer {bare}"
        return HttpChannel(self._url, headers, self.initialize_params, self.timeout, ctx)

    def _header(self, key: str, value: Any) -> str:
        if not isinstance(value, str) or not re.fullmatch(r"[ -~]*", value.strip()):
            raise ConfigurationError(
                f"The {key} header of {self.name!r} must be one line of ASCII text."
            )
        return value.strip()


class StdioServer(McpServer):
    """A program that is started for each loop. It gets `env`, and none of the app's secrets."""

    _kind = "stdio"

    def __init__(
        self,
        name: str,
        command: str | Sequence[str | os.PathLike[str]],
        *,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        **options: Unpack[ServerOptions],
    ) -> None:
        self._configure(name, options)
        self._command = shlex.split(command) if isinstance(command, str) else [*map(str, command)]
        if not self._command:
            raise ConfigurationError(f"The server {name!r} needs a command to start it with.")
        self._env = {key: str(value) for key, value in (env or {}).items() if value is not None}
        self._cwd = None if cwd is None else os.fspath(cwd)

    def _channel(self, ctx: CallContext) -> Channel:
        return StdioChannel(
            self._command, self._env, self._cwd, self.initialize_params, self.timeout, ctx
        )


def as_server(entry: object) -> McpServer:
    """Any entry of `Agent.mcps`, as a server."""
    if isinstance(entry, McpServer):
        return entry
    if isinstance(entry, BaseToolset):
        return McpServer(entry.name, entry)
    raise ConfigurationError(
        f"mcps holds a {type(entry).__name__}. It takes a Toolset, HttpServer, StdioServer or "
        "McpServer; put a function in a toolset with @toolset.tool."
    )


def _names(names: Collection[str]) -> frozenset[str]:
    return frozenset(names.replace(",", " ").split() if isinstance(names, str) else names)
