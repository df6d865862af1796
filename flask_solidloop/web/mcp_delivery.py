"""Delivers an outside client's messages to a toolset, and commits each with its event."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from contextlib import nullcontext
from uuid import UUID

from flask import Request, current_app
from sqlalchemy import exc
from sqlalchemy.orm import Session

from flask_solidloop.engine.runtime import current_runtime
from flask_solidloop.errors import ToolError
from flask_solidloop.mcp import elicitation, methods, protocol
from flask_solidloop.mcp.base_toolset import BaseToolset
from flask_solidloop.mcp.context import CallContext, dispatch_state
from flask_solidloop.mcp.protocol import Code, Json
from flask_solidloop.mcp.questions import Asking, CannotAsk
from flask_solidloop.mcp.server_errors import McpError
from flask_solidloop.mcp.tool import Tool
from flask_solidloop.store.host_session import commits_as_savepoints
from flask_solidloop.web import mcp_request
from flask_solidloop.web.early_events import EarlyEvents
from flask_solidloop.web.inbound_log import InboundEvent
from flask_solidloop.web.mcp_client_session import ClientSession
from flask_solidloop.web.mcp_context import ASKING_METHODS, OutsideContext
from flask_solidloop.web.mcp_response import OUTAGES
from flask_solidloop.web.mcp_signed_questions import SignedQuestions
from flask_solidloop.web.mcp_streamed_questions import StreamedQuestions

_MODERN_STATUSES = {Code.METHOD_NOT_FOUND: 404, Code.MISSING_CAPABILITY: 400}


class Delivery:
    def __init__(
        self, toolset: BaseToolset, request: Request, db: Session, entry: InboundEvent
    ) -> None:
        self._toolset, self._request, self._db, self._entry = toolset, request, db, entry
        self.events = EarlyEvents.of(request)
        self.asker: SignedQuestions | StreamedQuestions | None = None
        self.has_begun = False
        """Whether a message has reached the toolset, and so may have had an effect."""

    def deliver(self, message: Json, session: ClientSession, modern: bool) -> tuple[int, bytes]:
        """Deliver one message. What it wrote commits with its event, unless it failed."""
        # Callers choose their keys, so two of them may well choose the same one.
        key = mcp_request.idempotency_key(message)
        own_key = key and str(UUID(session.digest(key)[:32], version=4))
        ctx = self._context(message, session, own_key)
        tool = self._called_tool(message, ctx)
        if modern and "id" in message:
            mcp_request.check_modern(message, tool, self._request)
        self.has_begun = True
        try:
            try:
                with commits_as_savepoints(self._db) if tool and tool.atomic else nullcontext():
                    reply = self._toolset.deliver(message, ctx)
            except Asking as asking:
                assert self.asker is not None
                self._db.rollback()
                return self._commit(self.asker.ask(asking, ctx), ctx, modern)
            if modern and isinstance(failure := dispatch_state(ctx).failure, CannotAsk):
                needed = {"requiredCapabilities": elicitation.CAPABILITY}
                reply = protocol.failure(message, Code.MISSING_CAPABILITY, str(failure), needed)
            if dispatch_state(ctx).failure is not None or (reply and "error" in reply):
                self._db.rollback()
                return self._commit(reply, ctx, modern)
            self._db.flush()
            if "solidloop" in current_app.extensions:  # An app may only serve a toolset.
                current_runtime().restore_role(self._db.connection())
            if reply and not modern and message["method"] == "initialize":
                session.open(protocol.member(message, "params"), reply["result"], ctx)
            return self._commit(reply, ctx, modern)
        except Exception as error:
            if isinstance(error, exc.DBAPIError) and error.connection_invalidated:
                raise  # Nobody knows whether the commit arrived.
            self._db.rollback()
            if message["method"] == "initialize":
                session.row = self._entry.session_id = None
            reply = methods.failure_reply(self._toolset, message, error, ctx)
            return self._commit(reply if "id" in message else None, ctx, modern)

    def _context(self, message: Json, session: ClientSession, key: str | None) -> OutsideContext:
        asker, events = self.asker, self.events
        send: Callable[[bytes], object] | None = None
        if isinstance(asker, StreamedQuestions) and asker.is_resumed:
            send = asker.post_progress
        elif events and "id" in message and message["method"] in ASKING_METHODS:
            send = events.send_event
        key = (asker and asker.round.idempotency_key) or key
        ctx = OutsideContext(message, send, principal=session.caller.principal, idempotency_key=key)
        ctx.session_id = session.id
        if asker:
            dispatch_state(ctx).answers, ctx.last_progress = (
                asker.round.answers,
                asker.round.progress,
            )
        if isinstance(asker, SignedQuestions):
            dispatch_state(ctx).early_answer = asker.early_answer
        return ctx

    def _called_tool(self, message: Json, ctx: CallContext) -> Tool | None:
        name = protocol.member(message, "params").get("name")
        if message["method"] != "tools/call" or not isinstance(name, str):
            return None
        try:
            return methods.visible_tool(self._toolset, name, ctx)
        except OUTAGES:
            raise
        except Exception as error:
            text = methods.failed("tools/call", error, ctx)
            raise McpError(text, Code.INTERNAL_ERROR, status=200) from None

    def _commit(self, reply: Json | None, ctx: CallContext, modern: bool) -> tuple[int, bytes]:
        error = protocol.member(reply, "error")
        refused = _MODERN_STATUSES.get(error.get("code", 0)) if modern and error else None
        status = 202 if reply is None else refused or 200
        body = b"" if reply is None else protocol.encode(reply)
        failure = dispatch_state(ctx).failure
        problem = error.get("message") if failure is None else _describe(failure)
        self._entry.store(self._db.connection(), status, body, problem)
        if isinstance(self.asker, StreamedQuestions) and self.asker.is_resumed:
            self.asker.post(body)
        self._db.commit()
        return status, body


def _describe(failure: BaseException) -> str:
    expected = isinstance(failure, ToolError)
    return str(failure) if expected else "".join(traceback.format_exception(failure))
