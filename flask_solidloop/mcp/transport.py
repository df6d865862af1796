"""How a message reaches a server."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NoReturn, Protocol

from flask_solidloop.errors import ConfigurationError
from flask_solidloop.mcp import methods, protocol
from flask_solidloop.mcp.base_toolset import BaseToolset
from flask_solidloop.mcp.context import CallContext, dispatch_state
from flask_solidloop.mcp.protocol import Code, Json
from flask_solidloop.mcp.server_errors import (
    McpError,
    McpFault,
    McpInterrupted,
    McpTimeout,
    McpUnavailable,
)
from flask_solidloop.redaction import Redactor, WireRecord

logger = logging.getLogger("flask_solidloop")

MAX_REPLY_BYTES = 64 * 2**20


class Transport(Protocol):
    """Your own way to a server, for `McpServer(name, transport)`. A toolset is one, too.

    Raise `McpUnavailable` when a message surely had no effect. After any other exception the
    call counts as interrupted. Many threads call it at once.
    """

    def deliver(self, message: dict[str, Any], ctx: CallContext, /) -> dict[str, Any] | None:
        """Send one JSON-RPC `message` for the caller in `ctx`, and return the reply.

        Return `None` for a notification.
        """


@dataclass(slots=True)
class SessionState:
    """What is known of a server once connected. The next job, on any worker, starts from it."""

    era: Literal["legacy", "modern"]
    protocol_version: str
    session_id: str | None = None
    server_info: Json = field(default_factory=dict)
    capabilities: Json = field(default_factory=dict)
    instructions: str | None = None
    has_writes: bool = False
    """A call in this session may have left state on the server, which later calls rely on."""
    was_lost: bool = False
    """An earlier session with writes is gone, and the model has not been told yet."""
    is_loss_reported: bool = False
    """This attempt has told the model. It is no column: see `store.sessions.save_state`."""


@dataclass(slots=True)
class Exchange:
    """One message on its way. A channel fills in the record, and a new session's id."""

    message: Json
    record: WireRecord
    protocol_version: str | None
    session_id: str | None
    input_schema: Json | None = None
    """That of the tool being called."""
    listener: Listener | None = None


class Listener(Protocol):
    """Hears what a server sends during a call."""

    @property
    def takes_requests(self) -> bool: ...
    def hear(self, message: Json) -> Json | None: ...


class Channel:
    """Sends one client's messages to a server. It is open for one operation."""

    redactor: Redactor

    def session(
        self, state: SessionState | None, open_session: Callable[[], SessionState]
    ) -> SessionState:
        """The session to send in: that of `state`, unless the channel knows it to be gone."""
        return state or open_session()

    def send(self, exchange: Exchange) -> Any:
        """Return the reply, or raise an `McpFault`."""
        raise NotImplementedError

    def close(self) -> None:
        """Release what `send` opened."""


class DirectChannel(Channel):
    """Calls `deliver`, of a toolset or of the user's own transport."""

    def __init__(self, transport: Transport, redactor: Redactor, ctx: CallContext) -> None:
        self.redactor = redactor
        self._transport = transport
        self._ctx = ctx

    def send(self, exchange: Exchange) -> Any:
        transport, message, ctx = self._transport, exchange.message, self._ctx
        state = dispatch_state(ctx)
        ctx.session_id, state.addressee, state.failure = exchange.session_id, transport, None
        try:
            reply = transport.deliver(message, ctx)
        except Exception as error:
            if not isinstance(transport, BaseToolset):
                _raise_as_fault(error)
            reply = methods.failure_reply(transport, message, error, ctx)
        exchange.session_id = None if ctx.session_id is None else str(ctx.session_id)
        if reply is not None:
            exchange.record.response = protocol.encode(reply)
        return reply


def _raise_as_fault(error: Exception) -> NoReturn:
    if isinstance(error, McpFault | ConfigurationError):
        raise error
    logger.warning("A transport raised", exc_info=error)
    text = f"Its transport raised {type(error).__name__}."
    if isinstance(error, ConnectionRefusedError):
        raise McpUnavailable(text) from error
    raise (McpTimeout if isinstance(error, TimeoutError) else McpInterrupted)(text) from error


def too_large() -> McpError:
    return McpError(
        f"Its reply is over the limit of {MAX_REPLY_BYTES >> 20} MiB, and was not read. "
        "The request may have taken effect."
    )


def answer_to(request: Json, listener: Listener | None) -> Json | None:
    """Our reply to a server's request. A notification gets `None`."""
    reply = listener.hear(request) if listener else None
    if "id" not in request:
        return None
    if reply:
        return reply
    if request["method"] == "ping":
        return protocol.success(request, {})
    return protocol.failure(request, Code.METHOD_NOT_FOUND, "This client does not offer that.")


def is_reply_to(message: Json, received: Any) -> bool:
    """Whether `received` answers `message`. An early rejection may have a null or made-up id."""
    if not isinstance(received, dict) or "method" in received:
        return False
    return received.get("id") == message["id"] or (
        "error" in received and not protocol.is_our_id(received.get("id"))
    )
