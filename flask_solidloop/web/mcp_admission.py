"""Admits a request to a served toolset, or refuses it and logs why."""

from __future__ import annotations

import logging
import traceback
from dataclasses import dataclass, field

from flask import Request, Response
from sqlalchemy.orm import Session
from werkzeug.exceptions import HTTPException

from flask_solidloop.mcp.base_toolset import BaseToolset
from flask_solidloop.mcp.server_errors import McpError
from flask_solidloop.redaction import Redactor
from flask_solidloop.web import auth
from flask_solidloop.web.inbound_log import InboundEvent, RefusalLogLimit
from flask_solidloop.web.mcp_request import refusal
from flask_solidloop.web.mcp_response import OUTAGES, error_response

logger = logging.getLogger("flask_solidloop")


@dataclass(frozen=True)
class Endpoint:
    """One mount of a toolset: what all the requests to it share."""

    toolset: BaseToolset
    auth: auth.Auth
    allowed_origins: frozenset[str]
    # Two, so that a flood from strangers does not hide the mistakes of real clients.
    anonymous_refusals: RefusalLogLimit = field(default_factory=RefusalLogLimit)
    authenticated_refusals: RefusalLogLimit = field(default_factory=RefusalLogLimit)


class Admission:
    def __init__(
        self, endpoint: Endpoint, request: Request, db: Session, entry: InboundEvent
    ) -> None:
        self._endpoint, self._request, self._db, self._entry = endpoint, request, db, entry
        self._challenge: dict[str, str] = {}

    def admit(self) -> auth.Caller:
        request = self._request
        if not auth.is_allowed(request.headers.get("Origin"), self._endpoint.allowed_origins):
            raise refusal(403, "This Origin is not among the endpoint's allowed_origins.")
        why = "auth refused it."
        try:
            self._entry.caller = auth.authenticate(self._endpoint.auth, self._entry.token, request)
        except OUTAGES:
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
            logger.error("The auth of %s raised\n%s", self._endpoint.toolset.name, trace)
        if self._entry.caller is None:
            raise refusal(401, why)
        return self._entry.caller

    def refuse(self, error: McpError) -> Response:
        self._db.rollback()
        response = error_response(self._entry.message, error)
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
            except OUTAGES:
                self._db.rollback()
        return response
