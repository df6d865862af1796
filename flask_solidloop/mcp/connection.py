"""Requests to one server: the handshake of either era, the wire log, and a session that dies."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import cache
from importlib import metadata
from typing import Any
from urllib.parse import quote

from flask_solidloop.content import storable, storable_json
from flask_solidloop.mcp import protocol
from flask_solidloop.mcp.context import CallContext
from flask_solidloop.mcp.faults import (
    McpError,
    McpFault,
    McpInterrupted,
    McpTimeout,
    McpUnavailable,
)
from flask_solidloop.mcp.protocol import LEGACY_VERSIONS, MODERN_VERSION, Code, Json, member
from flask_solidloop.mcp.servers import McpServer
from flask_solidloop.mcp.transport import Exchange, SessionState, is_reply_to
from flask_solidloop.redaction import WireRecord

# How a server that has gone back to the legacy era refuses a modern request.
_WRONG_ERA = (Code.SERVER_ERROR, Code.INVALID_REQUEST, Code.UNSUPPORTED_VERSION)


class Connection:
    """Lasts for one operation of a `Client`."""

    def __init__(
        self,
        server: McpServer,
        ctx: CallContext,
        log: Callable[[WireRecord], object],
        state: SessionState | None,
    ) -> None:
        self._server = server
        self._log = log
        self._channel = server._channel(ctx)
        self.state = state

    def close(self) -> None:
        self._channel.close()

    def open(self) -> SessionState:
        """Find the server's era, and open a session if it is one that has them."""
        # Only `initialize` can carry initialize_params, or reach a toolset's on_initialize.
        legacy_first = self._server._kind == "in_process" or self._server.initialize_params
        state = None if legacy_first else self._discover()
        try:
            self.state = state or self._initialize()
        except McpError as error:
            # Perhaps it is modern after all, and was too slow in starting to answer the probe.
            modern = error.code in (Code.UNSUPPORTED_VERSION, Code.METHOD_NOT_FOUND)
            if not modern or (state := self._discover()) is None:
                raise
            self.state = state
        return self.state

    def request(self, method: str, params: Json, input_schema: Json | None = None) -> Json:
        state = self.state
        if state is None:
            state = self.open()
        elif state.era == "legacy" and self._channel.needs_handshake:
            state = self.state = self._initialize()
        try:
            return self._request(state, method, params, input_schema)
        except McpError as error:
            stale = state.session_id or (state.era == "modern" and error.code in _WRONG_ERA)
            if error.status not in (400, 404) or not stale:
                raise
        # The server turned it away unread, so it is safe to send again.
        return self._request(self.open(), method, params, input_schema)

    def _request(self, state: SessionState, method: str, params: Json, schema: Json | None) -> Json:
        if state.era == "modern":
            params = params | {"_meta": params.get("_meta", {}) | _envelope()}
        message = protocol.request(method, params)
        return self._send(message, state.protocol_version, state.session_id, schema)[0]

    def _discover(self, again: bool = True) -> SessionState | None:
        probe = protocol.request("server/discover", {"_meta": _envelope()})
        try:
            result, _ = self._send(probe, MODERN_VERSION)
        except McpError as error:
            if error.status in (401, 403):
                raise
            supported = error.data.get("supported") if isinstance(error.data, dict) else None
            invited = error.code == Code.UNSUPPORTED_VERSION and _has_modern(supported)
            return self._discover(again=False) if invited and again else None
        if not _has_modern(result.get("supportedVersions")):
            return None
        info = member(member(result, "_meta"), protocol.SERVER_INFO_KEY)
        return SessionState("modern", MODERN_VERSION, None, *_introduction(info, result))

    def _initialize(self) -> SessionState:
        params = {"protocolVersion": LEGACY_VERSIONS[0], "capabilities": {}, "clientInfo": _us()}
        message = protocol.request("initialize", params | (self._server.initialize_params or {}))
        result, session_id = self._send(message)
        version = result.get("protocolVersion")
        # The first version differs only in its HTTP transport, and many stdio servers stay on it.
        if version not in (*LEGACY_VERSIONS, "2024-11-05"):
            raise McpError(
                f"The MCP server {self._server.name!r} speaks version {version!r:.40} of the "
                f"protocol. We speak {', '.join([MODERN_VERSION, *LEGACY_VERSIONS])}."
            )
        if self._server._kind != "in_process":
            self._send(protocol.notification("notifications/initialized"), version, session_id)
        info = member(result, "serverInfo")
        return SessionState("legacy", version, session_id, *_introduction(info, result))

    def _send(
        self,
        message: Json,
        version: str | None = None,
        session_id: str | None = None,
        input_schema: Json | None = None,
    ) -> tuple[Json, str | None]:
        """Send and log one message. Returns its result, and the session's id."""
        is_call = message["method"] == "tools/call"
        url = address(self._server.name, message["params"]["name"] if is_call else None)
        record = WireRecord(message["method"], url, protocol.encode(message))
        exchange = Exchange(message, record, version, session_id, input_schema)
        started = time.perf_counter()
        try:
            result = _result(message, self._channel.send(exchange))
            if is_call and result.get("isError") is True:
                record.error = "The tool answered with an error."
            return result, exchange.session_id
        except McpFault as fault:
            record.error = storable(f"MCP server {self._server.name!r}: {fault}")
            # Only a tool call has effects. Anything else can simply be asked again.
            if not is_call and isinstance(fault, McpInterrupted | McpTimeout):
                raise McpUnavailable(record.error) from None
            fault.args = (record.error,)
            raise
        finally:
            record.duration = time.perf_counter() - started
            self._log(record)


def address(server: str, tool: str | None = None) -> str:
    """How the wire log names a server or its tool, whatever the transport."""
    names = [server] if tool is None else [server, tool]
    return "mcp://" + "/".join(quote(name, safe="", errors="replace") for name in names)


def _result(message: Json, reply: Any) -> Json:
    if "id" not in message:
        return {}
    if is_reply_to(message, reply):
        if error := member(reply, "error"):
            raise McpError(str(error.get("message")), error.get("code"), error.get("data"))
        if isinstance(reply.get("result"), dict):
            return member(reply, "result")
    if message["method"] == "tools/call":
        raise McpInterrupted("What it sent back is not the reply to this call.")
    raise McpError("What it sent back is not a JSON-RPC reply. Is this its MCP endpoint?")


def _introduction(info: Json, result: Json) -> tuple[Json, Json, str | None]:
    instructions = result.get("instructions")
    return (
        storable_json(info),
        storable_json(member(result, "capabilities")),
        storable(instructions) if isinstance(instructions, str) else None,
    )


def _has_modern(versions: Any) -> bool:
    return isinstance(versions, list) and MODERN_VERSION in versions


def _envelope() -> Json:
    return {
        protocol.VERSION_KEY: MODERN_VERSION,
        protocol.CAPABILITIES_KEY: {},
        protocol.CLIENT_INFO_KEY: _us(),
    }


@cache
def _us() -> Json:
    try:
        version = metadata.version("flask-solidloop")
    except metadata.PackageNotFoundError:
        version = "0"
    return {"name": "flask-solidloop", "version": version}
