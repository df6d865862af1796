"""Requests to one server: the session that they go in, what follows its loss, and the wire log."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any
from urllib.parse import quote

from flask_solidloop.content import storable
from flask_solidloop.mcp import protocol
from flask_solidloop.mcp.call_listener import CallListener
from flask_solidloop.mcp.configured_server import ConfiguredServer
from flask_solidloop.mcp.context import CallContext
from flask_solidloop.mcp.handshake import handshake, modern_meta
from flask_solidloop.mcp.offers import OfferedTool
from flask_solidloop.mcp.protocol import Code, Json, member
from flask_solidloop.mcp.server_errors import (
    McpError,
    McpFault,
    McpInterrupted,
    McpTimeout,
    McpUnavailable,
)
from flask_solidloop.mcp.transport import Exchange, SessionState, is_reply_to
from flask_solidloop.redaction import WireRecord

# How a server that has gone back to the legacy era refuses a modern request.
_WRONG_ERA = (Code.SERVER_ERROR, Code.INVALID_REQUEST, Code.UNSUPPORTED_VERSION)
_NO_SESSION = (400, 404)


class Connection:
    """Sends the requests of one `Client` operation in a session, and logs them."""

    def __init__(
        self,
        server: ConfiguredServer,
        ctx: CallContext,
        log: Callable[[WireRecord], object],
        state: SessionState | None,
        *,
        by_host: bool = False,
    ) -> None:
        self._server = server
        self._log = log
        self._channel = server.open_channel(ctx)
        self._by_host = by_host
        self._is_retry = ctx.attempt > 1
        self._has_found_loss = False
        self._listener: CallListener | None = None
        self.state = state

    def listen_with(self, listener: CallListener) -> None:
        """Have it hear what the server sends during a `tools/call`."""
        self._listener = listener
        listener.redact = lambda message: self._channel.redactor.result(message)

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
            raise McpError(self._describe_loss())
        if state.session_id and self._server.may_leave_state(tool):
            self.state = replace(state, has_writes=True)  # Also if its outcome stays unknown.
        try:
            return self._request(state, method, params, tool.input_schema)
        except (McpUnavailable, McpError) as fault:
            if isinstance(fault, McpUnavailable) or fault.status:
                self.state = state
            raise

    def _describe_loss(self) -> str:
        outcome = "The call was not sent."
        if self._is_retry:
            outcome = "The call was not sent again. An earlier attempt may have taken effect."
        return (
            f"{outcome} The session with the MCP server {self._server.name!r} was lost, and with "
            "it whatever earlier calls had selected, opened or set up there. Set that up again if "
            "this call relies on it, and then repeat the call."
        )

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
        earlier, opened = self.state, handshake(self._server, self._send, self.state)
        self._has_found_loss |= bool(earlier and earlier.has_writes)
        return replace(opened, was_lost=self._has_found_loss or bool(earlier and earlier.was_lost))

    def _request(self, state: SessionState, method: str, params: Json, schema: Json | None) -> Json:
        if state.era == "modern":
            meta = modern_meta(can_ask=bool(self._listener and self._listener.can_ask))
            params = params | {"_meta": params.get("_meta", {}) | meta}
        message = protocol.request(method, params)
        return self._send(message, state.protocol_version, state.session_id, schema)[0]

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
        listener = self._listener if is_call else None
        exchange = Exchange(message, record, version, session_id, input_schema, listener)
        started, is_good = time.perf_counter(), False
        try:
            reply = self._channel.send(exchange)
            is_good = bool(result := member(reply, "result")) and result.get("isError") is not True
            result = _result(message, self._redacted(reply, is_good))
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
            has_settings, redactor = message["method"] == "initialize", self._channel.redactor
            record.request = (redactor.body if has_settings else redactor.result)(record.request)
            record.response = self._redacted(record.response, is_good)
            record.duration = time.perf_counter() - started
            self._log(record)

    def _redacted(self, reply: Any, is_good: bool) -> Any:
        redactor = self._channel.redactor  # Sending may have changed the token.
        return redactor.result(reply) if is_good else redactor.error(reply)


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
