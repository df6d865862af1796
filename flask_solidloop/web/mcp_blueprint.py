"""Mounts a toolset in a Flask app."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from flask import Blueprint, Response, current_app, request
from flask.blueprints import BlueprintSetupState

from flask_solidloop.mcp.base_toolset import BaseToolset
from flask_solidloop.store.host_session import pin
from flask_solidloop.store.subjects import unwrap
from flask_solidloop.web.auth import Auth, checked_auth, checked_origins
from flask_solidloop.web.early_events import AllowingEarlyEvents
from flask_solidloop.web.jwt_auth import JwtAuth
from flask_solidloop.web.mcp_admission import Endpoint
from flask_solidloop.web.mcp_handler import McpHandler
from flask_solidloop.web.same_origin import exempt_from_csrf_tokens


def mcp_blueprint(toolset: BaseToolset, auth: Auth, allowed_origins: Iterable[str]) -> Blueprint:
    endpoint = Endpoint(toolset, checked_auth(auth), checked_origins(allowed_origins))
    blueprint = Blueprint("mcp_" + re.sub(r"\W", "_", toolset.name), __name__)

    def serve(**view_args: Any) -> Response:
        db = current_app.extensions["sqlalchemy"]
        return McpHandler(endpoint, unwrap(request), pin(db.session)).respond()

    @blueprint.record
    def mount(state: BlueprintSetupState) -> None:
        # With or without a last slash, and never by a redirect: clients drop their token at one.
        rule = "" if state.url_prefix else "/"
        state.add_url_rule(rule, "serve", serve, methods=_METHODS, strict_slashes=False)
        app: Any = state.app
        if not app.extensions.get(_IS_WRAPPED):
            app.wsgi_app, app.extensions[_IS_WRAPPED] = AllowingEarlyEvents(app.wsgi_app), True
        if isinstance(auth, JwtAuth):
            auth.serve_metadata(state.app)

    exempt_from_csrf_tokens(blueprint)
    return blueprint


_IS_WRAPPED = "solidloop.early_events"
_METHODS = ("POST", "DELETE", "GET")
