"""The HTTP responses of a served toolset."""

from __future__ import annotations

from typing import Any

from flask import Response
from sqlalchemy import exc

from flask_solidloop.mcp import protocol
from flask_solidloop.mcp.protocol import Code
from flask_solidloop.mcp.server_errors import McpError

OUTAGES = (exc.OperationalError, exc.InterfaceError, exc.TimeoutError)
"""What the database raises when it cannot be reached. The client gets a 503 or a 500."""
_EXTRA_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    405: {"Allow": "POST, DELETE"},
    503: {"Retry-After": "5"},
}


def json_response(status: int, body: bytes = b"") -> Response:
    response = Response(body, status, _EXTRA_HEADERS.get(status), content_type="application/json")
    if not body:
        del response.headers["Content-Type"]
    return response


def error_response(message: Any, error: McpError) -> Response:
    if error.status == 401:
        return json_response(401)
    code = error.code or Code.INTERNAL_ERROR
    reply = protocol.failure(message, code, str(error), error.data)
    return json_response(error.status or 400, protocol.encode(reply))
