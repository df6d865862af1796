"""The entries of `Agent.mcps`: where a server is, and what an agent may do with it."""

from __future__ import annotations

import inspect
import os
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Unpack

import httpx

from flask_solidloop.errors import ConfigurationError
from flask_solidloop.mcp.base_toolset import BaseToolset
from flask_solidloop.mcp.configured_server import ConfiguredServer, ServerKind, ServerOptions
from flask_solidloop.mcp.context import CallContext, dispatch_state
from flask_solidloop.mcp.event_loop import awaited
from flask_solidloop.mcp.http import HttpChannel
from flask_solidloop.mcp.oauth.channel import OAuthChannel, ProtectedServer
from flask_solidloop.mcp.oauth.options import OAuth
from flask_solidloop.mcp.stdio import StdioChannel
from flask_solidloop.mcp.tool import (
    check_options,
)
from flask_solidloop.mcp.transport import Channel, DirectChannel, Transport
from flask_solidloop.redaction import Redactor


class McpServer:
    """An entry of `Agent.mcps` that gives options to a toolset, or to a transport of yours.

    Args:
        name: Names the server in the loop's sessions and wire log.
        transport: A `Toolset`, or any `Transport`.
        prefix: "bank" offers the server's `pay` to the model as `bank_pay`.
        tools: The only tools to offer, by the server's own names. By default all.
        required_tools: The loop fails if the server lacks one of these.
        requires_approval: `True`, tool names, or a function of `(arguments, ctx)`.
        if_interrupted: "retry", "report" or "ask": what follows a call whose outcome is unknown.
        timeout: Seconds for one request; 60 by default.
        initialize_params: Merged into the params of the `initialize` request.
        limits: Each `Limit` that its calls count against.
        trusted: Believe the server's read-only and idempotent hints.
        stateless: It keeps nothing between calls, so the model is not told of a lost session.
        deferred: The model gets its tools by searching for them, and not in each request.
        questions: Whether it may ask the user. By default it may if it speaks MCP 2026-07-28.
    """

    def __init__(self, name: str, transport: Transport, **options: Unpack[ServerOptions]) -> None:
        if not hasattr(transport, "deliver") or isinstance(transport, type):
            raise ConfigurationError(
                f"The transport of {name!r} must be a Toolset, or an object with deliver(message, "
                "ctx). For a URL use HttpServer, and for a command StdioServer."
            )
        toolset = transport if isinstance(transport, BaseToolset) else None
        self._configure(name, "custom" if toolset is None else "in_process", options, toolset)
        self._transport = transport

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    def _configure(
        self,
        name: str,
        kind: ServerKind,
        options: ServerOptions,
        toolset: BaseToolset | None = None,
    ) -> None:
        check_options(options, ServerOptions)
        if not isinstance(name, str) or not name.strip():
            raise ConfigurationError(f"{type(self).__name__} takes a name first, such as 'docs'.")
        self.name = name
        self._server = ConfiguredServer(name, kind, self._channel, options, toolset)

    def _channel(self, ctx: CallContext) -> Channel:
        return DirectChannel(
            self._transport, Redactor("", {}, settings=self._server.initialize_params), ctx
        )


class HttpServer(McpServer):
    """An entry of `Agent.mcps` for an MCP server that speaks Streamable HTTP.

    Args:
        name: Names the server in the loop's sessions and wire log.
        url: Its endpoint.
        token: A bearer token, or a function of nothing or of the `CallContext` that returns one.
        oauth: An `OAuth`, to get each principal's token by signing in, in place of `token`.
        headers: Sent with each request.
        prefix: "bank" offers the server's `pay` to the model as `bank_pay`.
        tools: The only tools to offer, by the server's own names. By default all.
        required_tools: The loop fails if the server lacks one of these.
        requires_approval: `True`, tool names, or a function of `(arguments, ctx)`.
        if_interrupted: "retry", "report" or "ask": what follows a call whose outcome is unknown.
        timeout: Seconds for one request; 60 by default.
        initialize_params: Merged into the params of the `initialize` request.
        limits: Each `Limit` that its calls count against.
        trusted: Believe the server's read-only and idempotent hints.
        stateless: It keeps nothing between calls, so the model is not told of a lost session.
        deferred: The model gets its tools by searching for them, and not in each request.
        questions: Whether it may ask the user. By default it may if it speaks MCP 2026-07-28.
    """

    def __init__(
        self,
        name: str,
        url: str,
        *,
        token: str | Callable[[], str | None] | Callable[[CallContext], str | None] | None = None,
        oauth: OAuth | None = None,
        headers: Mapping[str, str] | None = None,
        **options: Unpack[ServerOptions],
    ) -> None:
        self._configure(name, "http", options)
        self._url = str(url).strip()
        try:
            address = httpx.URL(self._url)
        except httpx.InvalidURL:
            address = httpx.URL()
        if address.scheme not in ("http", "https") or not address.host:
            raise ConfigurationError(f"The URL of {name!r} must be like https://example.com/mcp.")
        self._token = token
        self._headers = {key.lower(): self._header(key, v) for key, v in (headers or {}).items()}
        if oauth is not None and not isinstance(oauth, OAuth):
            raise ConfigurationError(f"The oauth of {name!r} must be OAuth(), or None.")
        if oauth and (token or "authorization" in self._headers):
            raise ConfigurationError(f"{name!r} has both oauth= and a token. Remove one.")
        self._protected = oauth and ProtectedServer(name, self._url, oauth)

    def _channel(self, ctx: CallContext) -> Channel:
        if self._protected:
            if (tokens_for := dispatch_state(ctx).tokens_for) is None:
                raise ConfigurationError(f"{self.name!r} uses OAuth, so only a loop can call it.")
            return OAuthChannel(tokens_for(self._protected), partial(self._http, ctx))
        token: Any = self._token
        if callable(token):
            parameters = inspect.signature(token).parameters.values()
            wants = any(p.default is p.empty and p.kind < p.VAR_POSITIONAL for p in parameters)
            token = awaited(token(ctx) if wants else token())
        return self._http(ctx, token)

    def _http(self, ctx: CallContext, token: str | None) -> Channel:
        headers = dict(self._headers)
        if token:
            bare = re.sub(r"(?i)^bearer\s+", "", self._header("Authorization", token))
            headers["authorization"] = f"Bearer {bare}"
        return HttpChannel(
            self._url, headers, self._server.initialize_params, self._server.timeout, ctx
        )

    def _header(self, key: str, value: Any) -> str:
        if not isinstance(value, str) or not re.fullmatch(r"[ -~]*", value.strip()):
            raise ConfigurationError(
                f"The {key} header of {self.name!r} must be one line of ASCII text."
            )
        return value.strip()


class StdioServer(McpServer):
    """An entry of `Agent.mcps` for an MCP server that is a program, started for each loop.

    Args:
        name: Names the server in the loop's sessions and wire log.
        command: The program and its arguments, as a list or as one line.
        env: Its variables. Of the app's own it gets only `PATH`, `HOME` and the like.
        cwd: Its working directory.
        prefix: "bank" offers the server's `pay` to the model as `bank_pay`.
        tools: The only tools to offer, by the server's own names. By default all.
        required_tools: The loop fails if the server lacks one of these.
        requires_approval: `True`, tool names, or a function of `(arguments, ctx)`.
        if_interrupted: "retry", "report" or "ask": what follows a call whose outcome is unknown.
        timeout: Seconds for one request; 60 by default.
        initialize_params: Merged into the params of the `initialize` request.
        limits: Each `Limit` that its calls count against.
        trusted: Believe the server's read-only and idempotent hints.
        stateless: It keeps nothing between calls, so the model is not told of a lost session.
        deferred: The model gets its tools by searching for them, and not in each request.
        questions: Whether it may ask the user. By default it may if it speaks MCP 2026-07-28.
    """

    def __init__(
        self,
        name: str,
        command: str | Sequence[str | os.PathLike[str]],
        *,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        **options: Unpack[ServerOptions],
    ) -> None:
        self._configure(name, "stdio", options)
        self._command = shlex.split(command) if isinstance(command, str) else [*map(str, command)]
        if not self._command:
            raise ConfigurationError(f"The server {name!r} needs a command to start it with.")
        self._env = {key: str(value) for key, value in (env or {}).items() if value is not None}
        self._cwd = None if cwd is None else os.fspath(cwd)

    def _channel(self, ctx: CallContext) -> Channel:
        return StdioChannel(
            self._command,
            self._env,
            self._cwd,
            self._server.initialize_params,
            self._server.timeout,
            ctx,
        )


def as_server(entry: object) -> ConfiguredServer:
    """Any entry of `Agent.mcps`, as a server."""
    if isinstance(entry, McpServer):
        return entry._server
    if isinstance(entry, BaseToolset):
        return McpServer(entry.name, entry)._server
    raise ConfigurationError(
        f"mcps holds a {type(entry).__name__}. It takes a Toolset, HttpServer, StdioServer or "
        "McpServer; put a function in a toolset with @toolset.tool."
    )
