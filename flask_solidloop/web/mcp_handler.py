"""Serves one HTTP request to a toolset, by the kind of message that it carries."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from typing import Any

from flask import Request, Response
from sqlalchemy.orm import Session

from flask_solidloop.mcp import elicitation, headers, protocol
from flask_solidloop.mcp.protocol import Code, Json
from flask_solidloop.mcp.server_errors import McpError
from flask_solidloop.store.queries import inbound_calls, inbound_sessions
from flask_solidloop.web import auth, early_events, mcp_request, sessionless_clients
from flask_solidloop.web.early_events import event
from flask_solidloop.web.inbound_log import InboundEvent
from flask_solidloop.web.mcp_admission import Admission, Endpoint
from flask_solidloop.web.mcp_client_session import ClientSession
from flask_solidloop.web.mcp_context import ASKING_METHODS
from flask_solidloop.web.mcp_delivery import Delivery
from flask_solidloop.web.mcp_request import refusal
from flask_solidloop.web.mcp_response import OUTAGES, error_response, json_response
from flask_solidloop.web.mcp_signed_questions import SignedQuestions
from flask_solidloop.web.mcp_streamed_questions import StreamedQuestions

logger = logging.getLogger("flask_solidloop")


class McpHandler:
    def __init__(self, endpoint: Endpoint, request: Request, db: Session) -> None:
        self._toolset, self._request, self._db = endpoint.toolset, request, db
        self._entry = InboundEvent(endpoint.toolset.name, request, auth.token_of(request))
        self._admission = Admission(endpoint, request, db, self._entry)
        self._delivery = Delivery(endpoint.toolset, request, db, self._entry)

    def respond(self) -> Response:
        response = self._respond()
        asker, events = self._delivery.asker, self._delivery.events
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
            caller = self._admission.admit()
            client = ClientSession(self._toolset.name, caller, self._request, self._db, self._entry)
            return self._serve(client)
        except McpError as error:
            return self._admission.refuse(error)
        except OUTAGES:
            logger.exception("The database failed a request to %s", self._toolset.name)
            self._db.rollback()
            # A client may repeat a request after a 503, so that is only for one that did nothing.
            text = "The database is unavailable."
            status = 500 if self._delivery.has_begun else 503
            return error_response(self._entry.message, refusal(status, text, Code.SERVER_ERROR))

    def _serve(self, client: ClientSession) -> Response:
        request, entry = self._request, self._entry
        if request.method == "DELETE":
            session = client.join()
            inbound_sessions.end_session(self._db.connection(), session.id)
            entry.store(self._db.connection(), 204, b"", None)
            self._db.commit()
            return json_response(204)
        if request.method != "POST":
            raise refusal(405, "This server opens no stream of its own. POST each message.")

        entry.body = mcp_request.read_body(request)
        entry.message = message = mcp_request.parse(entry.body)
        if isinstance(message, list):
            response = self._serve_batch(message, client)
        elif protocol.is_reply_to_us(message):
            response = self._serve_answer(message, client)
        elif not protocol.is_request(message):
            raise refusal(400, "This is not a JSON-RPC 2.0 request.")
        else:
            modern = mcp_request.is_modern(message, request)
            if modern:
                client.find(sessionless_clients.key_of(message))
            elif message["method"] != "initialize":
                client.join()
            self._delivery.asker = self._asker_for(message, client, modern)
            response = json_response(*self._delivery.deliver(message, client, modern))
            if modern and not client.row:
                digest = client.digest(sessionless_clients.key_of(message))
                sessionless_clients.register(self._db, digest, entry)
            elif not modern and client.row and message["method"] == "initialize":
                response.headers[headers.SESSION] = str(client.id)
        client.note_use()
        return response

    def _asker_for(
        self, message: Json, client: ClientSession, modern: bool
    ) -> SignedQuestions | StreamedQuestions | None:
        """How to put the questions of this request, if its client can show any."""
        session, may_ask = client.row, "id" in message and message["method"] in ASKING_METHODS
        if modern:
            declared = protocol.member(protocol.meta_of(message), protocol.CAPABILITIES_KEY)
            if may_ask and elicitation.shows_forms(declared):
                return SignedQuestions(self._toolset, message, client.digest)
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

    def _serve_answer(self, reply: Json, client: ClientSession) -> Response:
        """Run the call that has asked again. Its reply goes to its own response."""
        session = client.join()
        self._delivery.asker = asker = StreamedQuestions.resume(self._db, session.id, reply)
        if asker is None:
            return json_response(202)
        self._entry.message = asker.call
        try:
            self._delivery.deliver(asker.call, client, modern=False)
        except McpError as error:
            asker.post(self._admission.refuse(error).data)
            self._db.commit()
        return json_response(202)

    def _serve_batch(self, batch: list[Any], client: ClientSession) -> Response:
        self._delivery.events = None
        mcp_request.check_batch(batch, client.join().protocol_version)
        replies = []
        for message in batch:
            self._entry.message, self._entry.body = message, protocol.encode(message)
            try:
                replies.append(self._delivery.deliver(message, client, modern=False)[1])
            except McpError as error:  # Those before it have committed, and are owed their replies.
                refused = self._admission.refuse(error)
                replies.append(refused.data if "id" in message else b"")
        joined = b",".join(filter(None, replies))
        return json_response(200, b"[%b]" % joined) if joined else json_response(202)
