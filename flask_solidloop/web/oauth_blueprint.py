"""The pages through which a person connects their account at an MCP server."""

import logging
import re
from collections.abc import Callable
from typing import Any

from flask import Blueprint, Response, abort, jsonify, make_response, redirect, request, url_for
from flask.blueprints import BlueprintSetupState
from flask.typing import ResponseReturnValue
from markupsafe import Markup
from werkzeug.wrappers import Response as AnyResponse

from flask_solidloop.engine.oauth import sign_in, waiters
from flask_solidloop.engine.oauth.principals import Owner
from flask_solidloop.engine.oauth.sign_in import Refused
from flask_solidloop.engine.runtime import current_runtime
from flask_solidloop.errors import ConfigurationError
from flask_solidloop.mcp.event_loop import awaited
from flask_solidloop.mcp.oauth.client import client_metadata
from flask_solidloop.mcp.protocol import Json
from flask_solidloop.mcp.server_errors import McpFault
from flask_solidloop.mcp.signature import accepts
from flask_solidloop.store.models.oauth import LINK_ENDPOINT
from flask_solidloop.store.subjects import unwrap
from flask_solidloop.web.auth import is_refusal
from flask_solidloop.web.loopback import is_loopback_host

logger = logging.getLogger("flask_solidloop")

_OWN_PATH = re.compile(r"/(?!/)[!-\[\]-~]{0,2000}")
_PAGE = Markup("""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta name="color-scheme" content="light dark"><title>{title}</title>
<h1>{title}</h1><p>{text}</p></html>""")
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'none'; frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
}


def oauth_blueprint(
    principal: Callable[[], Any], client_name: str | None, metadata_document: bool
) -> Blueprint:
    if not accepts(principal):
        raise ConfigurationError(
            "principal must be a function that returns who is signed in, such as "
            "principal=lambda: current_user."
        )
    blueprint = Blueprint("solidloop_oauth", __name__)

    def visitor() -> Owner:
        found = unwrap(awaited(principal()))
        if isinstance(found, AnyResponse):
            abort(found)
        if is_refusal(found):
            raise Refused(401, "Sign in first, and then open this link again.")
        return Owner.of(found)

    def metadata() -> Json:
        return client_metadata(client_name or request.host, url_for(".callback", _external=True))

    @blueprint.get("/client-metadata.json")
    def document() -> Response:
        return jsonify(metadata() | {"client_id": url_for(".document", _external=True)})

    @blueprint.get("/<key>")
    def link(key: str) -> ResponseReturnValue:
        runtime, next_url = current_runtime(), request.args.get("next")
        if next_url is not None and not _OWN_PATH.fullmatch(next_url):
            raise Refused(400, "next must be a path on this site, such as /chat.")
        consent = sign_in.find(runtime, key, visitor())
        if consent.given_at:
            return _connected(consent.server, next_url)
        is_public = metadata_document and request.is_secure and not is_loopback_host(request.host)
        address = url_for(".document", _external=True) if is_public else None
        return redirect(sign_in.begin(runtime, consent, metadata(), address, next_url))

    @blueprint.get("/callback")
    def callback() -> ResponseReturnValue:
        runtime, key = current_runtime(), request.args.get("state", "").partition(".")[0]
        consent = sign_in.find(runtime, key, visitor())
        next_url = sign_in.finish(runtime, consent, request.args)
        runtime.db.session.close()  # Each loop that goes on takes a connection from the pool.
        waiters.release(runtime, consent.key)
        return _connected(consent.server, next_url)

    @blueprint.errorhandler(Refused)
    def refused(error: Refused) -> Response:
        return _page("Not connected", str(error), error.status)

    @blueprint.errorhandler(McpFault)
    def failed(error: McpFault) -> Response:
        logger.warning("An account could not be connected: %s", error)
        return _page("Not connected", "The service did not accept the sign-in. Try again.", 502)

    @blueprint.after_request
    def protect(response: Response) -> Response:
        if not response.is_json:
            response.headers.update(_HEADERS)
        return response

    @blueprint.record
    def note_endpoint(state: BlueprintSetupState) -> None:
        state.app.extensions[LINK_ENDPOINT] = f"{state.name_prefix}.{state.name}.link".lstrip(".")

    return blueprint


def _connected(server: str, next_url: str | None) -> ResponseReturnValue:
    if next_url:
        return redirect(next_url)
    return _page("Connected", f"Your account at {server} is connected. You can close this page.")


def _page(title: str, text: str, status: int = 200) -> Response:
    return make_response(_PAGE.format(title=title, text=text), status)
