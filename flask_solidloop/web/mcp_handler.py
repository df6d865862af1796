"""One HTTP request to a served toolset, from its origin to its commit."""

from __future__ import annotations

import hashlib
import logging
import re
import secrets
import traceback
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from uuid import UUID

from flask import Request, Response, current_app
from sqlalchemy import exc
from sqlalchemy.orm import Session
from werkzeug.exceptions import HTTPException

from flask_solidloop.content import storable, storable_json
from flask_solidloop.engine.runtime import current_runtime
from flask_solidloop.errors import ConfigurationError, ToolError
from flask_solidloop.mcp import elicitation, headers, methods, protocol
from flask_solidloop.mcp.base_toolset import BaseToolset
from flask_solidloop.mcp.context import CallContext, dispatch_state
from flask_solidloop.mcp.protocol import Code, Json
from flask_solidloop.mcp.questions import Asking, CannotAsk
from flask_solidloop.mcp.server_errors import McpError
from flask_solidloop.mcp.tool import Tool
from flask_solidloop.redaction import Redactor
from flask_solidloop.store.host_session import commits_as_savepoints
from flask_solidloop.store.queries import inbound_calls, inbound_sessions
from flask_solidloop.web import auth, early_events, mcp_request, sessionless_clients
from flask_solidloop.web.early_events import EarlyEvents, event
from flask_solidloop.web.inbound_log import InboundEvent, RefusalLogLimit
from flask_solidloop.web.mcp_context import ASKING_METHODS, OutsideContext
from flask_solidloop.web.mcp_request import refusal
from flask_solidloop.web.mcp_signed_questions import SignedQuestions
from flask_solidloop.web.mcp_streamed_questions import StreamedQuestions

logger = logging.getLogger("flask_solidloop")

_OUTAGES = (exc.OperationalError, exc.InterfaceError, exc.TimeoutError)
_MODERN_STATUSES = {Code.METHOD_NOT_FOUND: 404, Code.MISSING_CAPABILITY: 400}
_EXTRA_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    405: {"Allow": "POST, DELETE"},
    503: {"Retry-After": "5"},
}


@dataclass(frozen=True)
class Endpoint:
    """One mount of a toolset: what all the requests to it share."""

    toolset: BaseToolset
    auth: auth.Auth
    allowed_origins: frozenset[str]
    # Two, so that a flood from strangers does not hide the mistakes of real clients.
    anonymous_refusals: RefusalLogLimit = field(default_factory=RefusalLogLimit)
    authenticated_refusals: RefusalLogLimit = field(default_factory=RefusalLogLimit)


class McpHandler:
    def __init__(self, endpoint: Endpoint, request: Request, db: Session) -> None:
        self._endpoint = endpoint
        self._toolset = endpoint.toolset
        self._request = request
        self._db = db
        self._entry = InboundEvent(endpoint.toolset.name, request, auth.token_of(request))
        self._session: inbound_sessions.LiveSession | None = None
        self._session_id: str | None = None
        self._delivered = False
        self._events = EarlyEvents.of(request)
        self._asker: SignedQuestions | StreamedQuestions | None = None
        self._challenge: dict[str, str] = {}

    def respond(self) -> Response:
        response = self._respond()
        asker, events = self._asker, self._events
        body: Iterable[bytes] = [event(response.data)] if events and events.has_started else []
        if isinstance(asker, StreamedQuestions) and asker.has_asked and not asker.is_resumed:
            is_question = protocol.is_request(protocol.decode(response.data))
            if is_question:
                body = asker.events(response.data)
                response = Response(body, headers=early_events.HEADERS)
            response.call_on_close(asker.close)
        if events and events.has_started:  # Its progress has begun the response.
            all(map(events.send, body))
        return response

    def _respond(self) -> Response:
        try:
            return self._serve(self._admit())
        except McpError as error:
            return self._refuse(error)
        except _OUTAGES:
            logger.exception("The database failed a request to %s", self._toolset.name)
            self._db.rollback()
            # A client may repeat a request after a 503, so that is only for one that did nothing.
            text = "The database is unavailable."
            return self._reply_to(refusal(500 if self._delivered else 503, text, Code.SERVER_ERROR))

    def _admit(self) -> auth.Caller:
        request = self._request
        if not auth.is_allowed(request.headers.get("Origin"), self._endpoint.allowed_origins):
            raise refusal(403, "This Origin is not among the endpoint's allowed_origins.")
        why = "auth refused it."
        try:
            self._entry.caller = auth.authenticate(self._endpoint.auth, self._entry.token, request)
        except _OUTAGES:
            raise
        except auth.Challenged as error:
            self._challenge = error.headers
            raise refusal(error.code or 401, str(error.description)) from None
        except HTTPException as error:
            if error.code in (403, 429):
                raise refusal(error.code, error.name) from None
        except Exception as error:
            why = f"auth raised {type(error).__name__}."
            trace = Redactor("", {}, self._entry.token).text(traceback.format_exc())
            logger.error("The auth of %s raised\n%s", self._toolset.name, trace)
        if self._entry.caller is None:
            raise refusal(401, why)
        return self._entry.caller

    def _serve(self, caller: auth.Caller) -> Response:
        request, entry = self._request, self._entry
        if request.method == "DELETE":
            session = self._join_session(caller)
            inbound_sessions.end_session(self._db.connection(), session.id)
            entry.store(self._db.connection(), 204, b"", None)
            self._db.commit()
            return _response(204)
        if request.method != "POST":
            raise refusal(405, "This server opens no stream of its own. POST each message.")

        entry.body = mcp_request.read_body(request)
        entry.message = message = mcp_request.parse(entry.body)
        if isinstance(message, list):
            response = self._serve_batch(message, caller)
        elif protocol.is_reply_to_us(message):
            response = self._serve_answer(message, caller)
        elif not protocol.is_request(message):
            raise refusal(400, "This is not a JSON-RPC 2.0 request.")
        else:
            modern = mcp_request.is_modern(message, request)
            if modern:
                digest = self._digest(caller, sessionless_clients.key_of(message))
                self._session = inbound_sessions.find_session(self._db.connection(), digest)
                entry.session_id = self._session.id if self._session else None
            elif message["method"] != "initialize":
                self._join_session(caller)
            self._asker = self._asker_for(message, caller, modern)
            response = _response(*self._answer(message, caller, modern))
            if modern and not self._session:
                sessionless_clients.register(self._db, digest, entry)
            elif not modern and self._session and message["method"] == "initialize":
                response.headers[headers.SESSION] = str(self._session_id)
        self._note_use()
        return response

    def _asker_for(
        self, message: Json, caller: auth.Caller, modern: bool
    ) -> SignedQuestions | StreamedQuestions | None:
        """How to put the questions of this request, if its client can show any."""
        session, may_ask = self._session, "id" in message and message["method"] in ASKING_METHODS
        if modern:
            declared = protocol.member(protocol.meta_of(message), protocol.CAPABILITIES_KEY)
            if may_ask and elicitation.shows_forms(declared):
                return SignedQuestions(self._toolset, message, partial(self._digest, caller))
        elif session and elicitation.shows_forms(session.capabilities or {}):
            if may_ask:
                return StreamedQuestions(self._db, session.id, message, self._request.environ)
            if message["method"] == "notifications/cancelled":
                cancelled = protocol.encode(protocol.member(message, "params").get("requestId"))
                connection = self._db.connection()
                inbound_calls.delete(
                    connection, session_id=session.id, request_id=cancelled.decode()
                )
        return None

    def _serve_answer(self, reply: Json, caller: auth.Caller) -> Response:
        """Run the call that has asked again. Its reply goes to its own response."""
        session = self._join_session(caller)
        self._asker = asker = StreamedQuestions.resume(self._db, session.id, reply)
        if asker is None:
            return _response(202)
        self._entry.message = asker.call
        try:
            self._answer(asker.call, caller, modern=False)
        except McpError as error:
            asker.post(self._refuse(error).data)
            self._db.commit()
        return _response(202)

    def _serve_batch(self, batch: list[Any], caller: auth.Caller) -> Response:
        self._events = None
        mcp_request.check_batch(batch, self._join_session(caller).protocol_version)
        replies = []
        for message in batch:
            self._entry.message, self._entry.body = message, protocol.encode(message)
            try:
                replies.append(self._answer(message, caller, modern=False)[1])
            except McpError as error:  # Those before it have committed, and are owed their replies.
                refused = self._refuse(error)
                replies.append(refused.data if "id" in message else b"")
        joined = b",".join(filter(None, replies))
        return _response(200, b"[%b]" % joined) if joined else _response(202)

    def _answer(self, message: Json, caller: auth.Caller, modern: bool) -> tuple[int, bytes]:
        """Deliver one message. What it wrote commits with its event, unless it failed."""
        # Callers choose their keys, so two of them may well choose the same one.
        key = mcp_request.idempotency_key(message)
        own_key = key and str(UUID(self._digest(caller, key)[:32], version=4))
        ctx = self._context(message, caller, own_key)
        tool = self._called_tool(message, ctx)
        if modern and "id" in message:
            mcp_request.check_modern(message, tool, self._request)
        self._delivered = True
        try:
            try:
                with commits_as_savepoints(self._db) if tool and tool.atomic else nullcontext():
                    reply = self._toolset.deliver(message, ctx)
            except Asking as asking:
                assert self._asker is not None
                self._db.rollback()
                return self._commit(self._asker.ask(asking, ctx), ctx, modern)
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
                self._open_session(protocol.member(message, "params"), reply["result"], caller, ctx)
            return self._commit(reply, ctx, modern)
        except Exception as error:
            if isinstance(error, exc.DBAPIError) and error.connection_invalidated:
                raise  # Nobody knows whether the commit arrived.
            self._db.rollback()
            if message["method"] == "initialize":
                self._session = self._entry.session_id = None
            reply = methods.failure_reply(self._toolset, message, error, ctx)
            return self._commit(reply if "id" in message else None, ctx, modern)

    def _context(self, message: Json, caller: auth.Caller, key: str | None) -> OutsideContext:
        asker, events = self._asker, self._events
        send: Callable[[bytes], object] | None = None
        if isinstance(asker, StreamedQuestions) and asker.is_resumed:
            send = asker.post_progress
        elif events and "id" in message and message["method"] in ASKING_METHODS:
            send = events.send_event
        key = (asker and asker.round.idempotency_key) or key
        ctx = OutsideContext(message, send, principal=caller.principal, idempotency_key=key)
        ctx.session_id = self._session_id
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
        except _OUTAGES:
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
        if isinstance(self._asker, StreamedQuestions) and self._asker.is_resumed:
            self._asker.post(body)
        self._db.commit()
        return status, body

    def _open_session(
        self, params: Json, result: Json, caller: auth.Caller, ctx: CallContext
    ) -> None:
        self._session_id = str(ctx.session_id or secrets.token_urlsafe(24))
        if not re.fullmatch(r"[!-~]{1,255}", self._session_id):
            raise ConfigurationError(
                "on_initialize must return None, or up to 255 ASCII characters without a space."
            )
        self._session = inbound_sessions.open_session(
            self._db.connection(),
            self._digest(caller, self._session_id),
            result["protocolVersion"],
            toolset=self._toolset.name,
            by=storable(Redactor("", {}, self._entry.token).text(caller.name)),
            subject_type=caller.subject_type,
            subject_id=caller.subject_id,
            client_info=storable_json(protocol.member(params, "clientInfo")),
            capabilities=storable_json(protocol.member(params, "capabilities")),
        )
        self._entry.session_id = self._session.id

    def _join_session(self, caller: auth.Caller) -> inbound_sessions.LiveSession:
        self._session_id = self._request.headers.get(headers.SESSION)
        if not self._session_id:
            mcp_request.check_legacy_version(self._request)
            raise refusal(400, "There is no Mcp-Session-Id header. Send initialize first.")
        digest = self._digest(caller, self._session_id)
        self._session = inbound_sessions.find_session(self._db.connection(), digest)
        if self._session is None:
            raise refusal(404, "This session is unknown or has ended. Send initialize again.")
        self._entry.session_id = self._session.id
        mcp_request.check_legacy_version(self._request)
        return self._session

    def _digest(self, caller: auth.Caller, value: str) -> str:
        """Binds a session id or an idempotency key to this endpoint and this principal."""
        path = self._request.path.rstrip("/")
        bound = [self._toolset.name, path, caller.identity, value]
        return hashlib.sha256(protocol.encode(bound)).hexdigest()

    def _note_use(self) -> None:
        """Update `last_used_at`. It follows the commit, so no conflict undoes a tool's work."""
        if self._session and self._session.was_idle:
            try:
                inbound_sessions.touch_session(self._db.connection(), self._session.id)
                self._db.commit()
            except _OUTAGES:
                self._db.rollback()

    def _refuse(self, error: McpError) -> Response:
        self._db.rollback()
        response = self._reply_to(error)
        response.headers.update(self._challenge)
        endpoint = self._endpoint
        limit = (
            endpoint.authenticated_refusals if self._entry.caller else endpoint.anonymous_refusals
        )
        if (skipped := limit.take()) is not None:
            why = str(error) + (f" ({skipped} before it were not stored.)" if skipped else "")
            try:
                self._entry.store(self._db.connection(), response.status_code, response.data, why)
                self._db.commit()
            except _OUTAGES:
                self._db.rollback()
        return response

    def _reply_to(self, error: McpError) -> Response:
        if error.status == 401:
            return _response(401)
        code = error.code or Code.INTERNAL_ERROR
        reply = protocol.failure(self._entry.message, code, str(error), error.data)
        return _response(error.status or 400, protocol.encode(reply))


def _describe(failure: BaseException) -> str:
    expected = isinstance(failure, ToolError)
    return str(failure) if expected else "".join(traceback.format_exception(failure))


def _response(status: int, body: bytes = b"") -> Response:
    response = Response(body, status, _EXTRA_HEADERS.get(status), content_type="application/json")
    if not body:
        del response.headers["Content-Type"]
    return response
