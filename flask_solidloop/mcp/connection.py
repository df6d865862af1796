"""Requests to one server: the handshake of either era, the wire log, and a session that dies."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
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
from flask_solidloop.mcp.offers import OfferedTool
from flask_solidloop.mcp.protocol import LEGACY_VERSIONS, MODERN_VERSION, Code, Json, member
from flask_solidloop.mcp.servers import McpServer
from flask_solidloop.mcp.transport import Exchange, SessionState, is_reply_to
from flask_solidloop.redaction import WireRecord

# How a server that has gone back to the legacy era refuses a modern request.
_WRONG_ERA = (Code.SERVER_ERROR, Code.INVALID_REQUEST, Code.UNSUPPORTED_VERSION)
_NO_SESSION = (400, 404)


class Connection:
    """Lasts for one operation of a `Client`."""

    def __init__(
        self,
        server: McpServer,
        ctx: CallContext,
        log: Callable[[WireRecord], object],
        state: SessionState | None,
        *,
        by_host: bool = False,
    ) -> None:
        self._server = server
        self._log = log
        self._channel = server._channel(ctx)
        self._by_host = by_host
        self._has_found_loss = False
        self.state = state

    def close(self) -> None:
        self._channel.close()

    def reopen(self) -> None:
        """Gives the present session up for a new one."""
        self.state = self._channel.session(None, self._open)

    def request(self, method: str, params: Json, tool: OfferedTool | None = None) -> Json:
        """`tool` is the one that a `tools/call` names."""
        self.state = self._channel.session(self.state, self._open)
        try:
            return self._request_in_session(method, params, tool)
        except McpError as error:
            if not self._is_session_gone(self.state, error):
                raise
        # The server turned it away unread, so it is safe to send again.
        self.reopen()
        return self._request_in_session(method, params, tool)

    def _request_in_session(self, method: str, params: Json, tool: OfferedTool | None) -> Json:
        state = self.state
        assert state is not None
        if tool is None:
            return self._request(state, method, params, None)
        # `was_lost` is kept for the model. The host's `on_mcp_session` must get through meanwhile.
        if self._has_found_loss if self._by_host else state.was_lost:
            self.state = replace(state, is_loss_reported=not self._by_host)
            raise McpError(
                f"The call was not sent. The session with the MCP server {self._server.name!r} was "
                "lost, and with it whatever earlier calls had selected, opened or set up there. "
                "Set that up again if this call relies on it, and then repeat the call."
            )
        if state.session_id and self._server._may_leave_state(tool):
            self.state = replace(state, has_writes=True)  # Also if its outcome stays unknown.
        try:
            return self._request(state, method, params, tool.input_schema)
        except (McpUnavailable, McpError) as fault:
            if isinstance(fault, McpUnavailable) or fault.status:
                self.state = state
            raise

    def _is_session_gone(self, state: SessionState, error: McpError) -> bool:
        if error.status not in _NO_SESSION:
            return False
        if not state.session_id:
            return state.era == "modern" and error.code in _WRONG_ERA
        # These statuses may be about the request alone, and a live session is not to be given up.
        try:
            self._request(state, "ping", {}, None)
        except McpError as refusal:
            return refusal.status in _NO_SESSION
        return False

    def _open(self) -> SessionState:
        earlier, opened = self.state, self._handshake()
        self._has_found_loss |= bool(earlier and earlier.has_writes)
        return replace(opened, was_lost=self._has_found_loss or bool(earlier and earlier.was_lost))

    def _handshake(self) -> SessionState:
        """Finds the server's era, and opens a session if it is one that has them."""
        kind, era = self._server._kind, self.state and self.state.era
        # Only `initialize` can carry initialize_params, or reach a toolset's on_initialize.
        needs_initialize = kind == "in_process" or self._server.initialize_params
        # A legacy program may meet the probe with seconds of silence, at each start.
        skips_probe = needs_initialize or (kind, era) == ("stdio", "legacy")
        try:
            if not skips_probe and (state := self._discover()):
                return state
        except McpUnavailable as outage:
            if not isinstance(outage.__cause__, McpInterrupted):
                raise
            # Some legacy servers, or their gateways, answer any unknown method with a 5xx.
            with suppress(McpError):
                return self._initialize()
            raise
        try:
            return self._initialize()
        except McpError as error:
            # Perhaps it is modern after all, and was too slow in starting to answer the probe.
            modern = error.code in (Code.UNSUPPORTED_VERSION, Code.METHOD_NOT_FOUND)
            if not modern or (state := self._discover()) is None:
                raise
            return state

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
        started, redactor = time.perf_counter(), self._channel.redactor
        redact = redactor.error
        try:
            reply = self._channel.send(exchange)
            if (result := member(reply, "result")) and result.get("isError") is not True:
                redact = redactor.result
            result = _result(message, redact(reply))
            if is_call and result.get("isError") is True:
                record.error = "The tool answered with an error."
            return result, exchange.session_id
        except McpFault as fault:
            record.error = storable(f"MCP server {self._server.name!r}: {fault}")
            fault.args = (record.error,)
            # Only a tool call has effects. Anything else can simply be asked again.
            if not is_call and isinstance(fault, McpInterrupted | McpTimeout):
                raise McpUnavailable(record.error, fault.retry_after) from fault
            raise
        finally:
            has_settings = message["method"] == "initialize"
            record.request = (redactor.body if has_settings else redactor.result)(record.request)
            record.response = redact(record.response)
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
        if isinstance(result := reply.get("result"), dict):
            if (kind := result.get("resultType", "complete")) not in ("complete", "input_required"):
                raise McpError(
                    f"Its result has the resultType {kind!r:.80}, which we do not support. "
                    "The request may have taken effect."
                )
            return result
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
