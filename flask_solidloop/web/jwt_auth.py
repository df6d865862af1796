"""`jwt_token`: an `auth` for access tokens that an authorization server has signed."""

from collections.abc import Callable, Iterable
from typing import Any
from urllib.parse import unquote, urlsplit

from flask import Request, Response, jsonify
from flask.sansio.app import App

from flask_solidloop.errors import ConfigurationError
from flask_solidloop.mcp.event_loop import awaited
from flask_solidloop.mcp.oauth.discovery import RESOURCE_METADATA, scopes_in
from flask_solidloop.mcp.oauth.options import checked_scopes, require_extra
from flask_solidloop.mcp.server_errors import McpFault
from flask_solidloop.mcp.signature import accepts
from flask_solidloop.store.subjects import unwrap
from flask_solidloop.web.auth import Auth, Challenged, is_refusal
from flask_solidloop.web.loopback import is_loopback_host


def jwt_token(
    *,
    issuer: str,
    audience: str,
    principal: Callable[[dict[str, Any]], object] | None = None,
    scopes: str | Iterable[str] = (),
    resource: str | None = None,
) -> Auth:
    """Make an `auth` that admits whoever has signed in at `issuer`, and tells clients to do so.

    Args:
        issuer: The URL of your authorization server, as its tokens have it in `iss`.
        audience: What they must have in `aud`: the toolset's whole URL.
        principal: Takes the token's claims, and returns who is calling or `None`. By default `sub`.
        scopes: A token needs all of these.
        resource: The toolset's whole URL, if your issuer puts something else in `aud`.
    """
    require_extra()
    principal = principal or (lambda claims: claims.get("sub"))
    if not accepts(principal, "claims"):
        raise ConfigurationError("The principal of jwt_token must be a function of the claims.")
    if not isinstance(audience, str) or not audience.strip():
        raise ConfigurationError("The audience of jwt_token must be the toolset's URL.")
    url = _url("resource", resource) if resource else _url("audience", audience)
    return JwtAuth(_url("issuer", issuer), audience.strip(), url, principal, checked_scopes(scopes))


class JwtAuth:
    def __init__(
        self,
        issuer: str,
        audience: str,
        resource: str,
        principal: Callable[[dict[str, Any]], object],
        scopes: list[str],
    ) -> None:
        from flask_solidloop.mcp.oauth.verifier import Verifier

        self._verifier = Verifier(issuer, audience)
        self._principal, self._scopes = principal, scopes
        self._resource = urlsplit(resource)
        self._metadata_path = RESOURCE_METADATA + self._resource.path.rstrip("/")
        self._metadata = {
            "resource": resource,
            "authorization_servers": [issuer],
            "bearer_methods_supported": ["header"],
        } | ({"scopes_supported": scopes} if scopes else {})

    def __call__(self, token: str | None, request: Request) -> object:
        if token is None:
            raise Challenged(401, "It sent no token.", self._challenge(request))
        try:
            claims = self._verifier.claims(token)
        except ValueError as error:
            raise Challenged(401, str(error), self._challenge(request, "invalid_token")) from None
        except McpFault:
            raise Challenged(503, "The issuer's keys cannot be read.") from None
        if missing := set(self._scopes) - set(scopes_in(claims.get("scope", claims.get("scp")))):
            why = f"The token lacks the scope {' '.join(sorted(missing))}."
            raise Challenged(403, why, self._challenge(request, "insufficient_scope"))
        found = unwrap(awaited(self._principal(claims)))
        if is_refusal(found):  # A 401 would only have the client sign in again.
            raise Challenged(403, "This account may not use this server.")
        return found

    def serve_metadata(self, app: App) -> None:
        """Its address is at the root of the site, whatever the toolset's prefix."""
        endpoint = f"solidloop_resource_metadata {self._metadata_path}"
        if endpoint not in app.view_functions:
            app.add_url_rule(unquote(self._metadata_path), endpoint, self._send_metadata)

    def _send_metadata(self) -> Response:
        response = jsonify(self._metadata)
        response.access_control_allow_origin = "*"
        return response

    def _challenge(self, request: Request, error: str | None = None) -> str:
        origin = f"{self._resource.scheme}://{self._resource.netloc}"
        parameters = {
            "error": error,
            "scope": " ".join(self._scopes),
            "resource_metadata": origin + request.script_root + self._metadata_path,
        }
        return "Bearer " + ", ".join(
            f'{key}="{value}"' for key, value in parameters.items() if value
        )


def _url(name: str, value: object) -> str:
    text = value.strip() if isinstance(value, str) else ""
    scheme, _, rest = text.partition("://")
    host = rest.partition("/")[0]
    is_safe = scheme == "https" or (scheme == "http" and is_loopback_host(host))
    if not (is_safe and host and text.isascii() and text.isprintable()) or set(text) & set(
        '"<?#@\\ '
    ):
        advice = " If it has to be something else, pass resource= too." * (name == "audience")
        raise ConfigurationError(
            f"The {name} of jwt_token must be an https URL with no query, not {value!r}.{advice}"
        )
    return text
