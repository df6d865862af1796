"""Decides who may use a chat's routes, and from which pages. Whatever is in doubt is refused."""

from typing import Any

from flask import Blueprint, Response, abort, current_app, request
from werkzeug.exceptions import HTTPException

from flask_solidloop.engine.api.chats import Refused
from flask_solidloop.engine.runtime.logs import logger
from flask_solidloop.errors import InvalidTransition
from flask_solidloop.store import subjects
from flask_solidloop.web.auth import authenticate, token_of
from flask_solidloop.web.chat.options import ChatOptions
from flask_solidloop.web.same_origin import exempt_from_csrf_tokens, is_from_own_page


def subject_of_request(options: ChatOptions) -> Any:
    origin = request.headers.get("Origin")
    is_from_browser = origin is not None or "Sec-Fetch-Site" in request.headers
    is_trusted = not is_from_browser or is_from_own_page() or origin in options.allowed_origins
    if request.method not in ("GET", "HEAD") and not is_trusted:
        abort(403, "This page may not use the chat. Add its origin to allowed_origins.")
    caller = authenticate(options.auth, token_of(request), subjects.unwrap(request))
    if caller and (caller.subject_id or isinstance(caller.principal, str)):
        return caller.principal
    if caller:
        kind = type(caller.principal).__name__
        logger.error("A chat's auth returned a %s. Return the customer's row, or text.", kind)
    return abort(401, "Sign in to use the chat.")


def add_handlers(blueprint: Blueprint, options: ChatOptions) -> None:
    exempt_from_csrf_tokens(blueprint)

    @blueprint.after_request
    def add_headers(response: Response) -> Response:
        response.headers.setdefault("Cache-Control", "no-store")
        response.headers["X-Content-Type-Options"] = "nosniff"
        response.vary.add("Origin")
        if (origin := request.headers.get("Origin")) in options.allowed_origins:
            response.access_control_allow_origin = origin
            response.access_control_allow_credentials = True
            response.headers["Access-Control-Allow-Methods"] = "GET, POST, DELETE"
            response.headers["Access-Control-Expose-Headers"] = "X-Chat-Refusal"
            if asked := request.access_control_request_headers:
                response.access_control_allow_headers = asked
        return response

    def as_text(error: Exception) -> Response | HTTPException:
        """The AI SDK shows a refusal's body as its error's message."""
        current_app.extensions["sqlalchemy"].session.rollback()
        if isinstance(error, HTTPException):
            if error.response is not None:
                return error
            headers = [each for each in error.get_headers() if each[0] != "Content-Type"]
            return Response(str(error.description), error.code, headers, "text/plain")
        refused = error if isinstance(error, Refused) else Refused("outdated")
        return Response(str(refused), 409, {"X-Chat-Refusal": refused.code}, "text/plain")

    # By code too, or the app's own page for that code would come first.
    for handled in HTTPException, Refused, InvalidTransition, 400, 401, 403, 404, 409, 413, 429:
        blueprint.register_error_handler(handled, as_text)
