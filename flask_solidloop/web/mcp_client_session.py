"""The session that a request to a served toolset opens or belongs to."""

from __future__ import annotations

import hashlib
import re
import secrets

from flask import Request
from sqlalchemy.orm import Session

from flask_solidloop.content import storable, storable_json
from flask_solidloop.errors import ConfigurationError
from flask_solidloop.mcp import headers, protocol
from flask_solidloop.mcp.context import CallContext
from flask_solidloop.mcp.protocol import Json
from flask_solidloop.redaction import Redactor
from flask_solidloop.store.queries import inbound_sessions
from flask_solidloop.web import auth, mcp_request
from flask_solidloop.web.inbound_log import InboundEvent
from flask_solidloop.web.mcp_request import refusal
from flask_solidloop.web.mcp_response import OUTAGES


class ClientSession:
    def __init__(
        self,
        toolset_name: str,
        caller: auth.Caller,
        request: Request,
        db: Session,
        entry: InboundEvent,
    ) -> None:
        self.caller = caller
        self.id: str | None = None
        """As the client sends it. Only its digest is stored."""
        self.row: inbound_sessions.LiveSession | None = None
        self._toolset_name, self._request, self._db, self._entry = toolset_name, request, db, entry

    def find(self, key: str) -> None:
        """Look up the session that has this id, or a sessionless client's key."""
        self.row = inbound_sessions.find_session(self._db.connection(), self.digest(key))
        self._entry.session_id = self.row.id if self.row else None

    def join(self) -> inbound_sessions.LiveSession:
        """The session that the request's header names."""
        self.id = self._request.headers.get(headers.SESSION)
        if not self.id:
            mcp_request.check_legacy_version(self._request)
            raise refusal(400, "There is no Mcp-Session-Id header. Send initialize first.")
        self.find(self.id)
        if self.row is None:
            raise refusal(404, "This session is unknown or has ended. Send initialize again.")
        mcp_request.check_legacy_version(self._request)
        return self.row

    def open(self, params: Json, result: Json, ctx: CallContext) -> None:
        self.id = str(ctx.session_id or secrets.token_urlsafe(24))
        if not re.fullmatch(r"[!-~]{1,255}", self.id):
            raise ConfigurationError(
                "on_initialize must return None, or up to 255 ASCII characters without a space."
            )
        self.row = inbound_sessions.open_session(
            self._db.connection(),
            self.digest(self.id),
            result["protocolVersion"],
            toolset=self._toolset_name,
            by=storable(Redactor("", {}, self._entry.token).text(self.caller.name)),
            subject_type=self.caller.subject_type,
            subject_id=self.caller.subject_id,
            client_info=storable_json(protocol.member(params, "clientInfo")),
            capabilities=storable_json(protocol.member(params, "capabilities")),
        )
        self._entry.session_id = self.row.id

    def digest(self, value: str) -> str:
        """Binds a session id or an idempotency key to this endpoint and this principal."""
        path = self._request.path.rstrip("/")
        bound = [self._toolset_name, path, self.caller.identity, value]
        return hashlib.sha256(protocol.encode(bound)).hexdigest()

    def note_use(self) -> None:
        """Update `last_used_at`. It follows the commit, so no conflict undoes a tool's work."""
        if self.row and self.row.was_idle:
            try:
                inbound_sessions.touch_session(self._db.connection(), self.row.id)
                self._db.commit()
            except OUTAGES:
                self._db.rollback()
