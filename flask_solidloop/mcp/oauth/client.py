"""Our requests to an authorization server. Authlib writes them, and `addresses` sends them."""

from dataclasses import dataclass, field
from typing import Any

from authlib.oauth2 import ClientAuth
from authlib.oauth2.rfc6749.parameters import prepare_grant_uri, prepare_token_request
from authlib.oauth2.rfc7009 import prepare_revoke_token_request
from authlib.oauth2.rfc7636 import create_s256_code_challenge

from flask_solidloop.content import storable
from flask_solidloop.mcp.oauth.addresses import OAuthError, Reach, fetch
from flask_solidloop.mcp.oauth.discovery import Authority, scopes_in
from flask_solidloop.mcp.protocol import Json
from flask_solidloop.mcp.server_errors import McpUnavailable
from flask_solidloop.redaction import Redactor

_BASIC, _POST, _NONE = "client_secret_basic", "client_secret_post", "none"
_TRANSIENT = ("server_error", "slow_down", "temporarily_unavailable")
_LONGEST_LIFETIME = 10 * 365 * 86_400


@dataclass(frozen=True, slots=True)
class Credentials:
    """Who the app is to one authorization server."""

    client_id: str
    secret: str | None = field(default=None, repr=False)
    auth_method: str | None = None
    expires_at: float | None = None


@dataclass(frozen=True, slots=True, repr=False)
class Tokens:
    access: str
    refresh: str | None
    lifetime: float | None
    scopes: list[str]


class OAuthClient:
    def __init__(self, authority: Authority, credentials: Credentials) -> None:
        self.authority, self.credentials = authority, credentials

    def authorization_url(
        self, redirect_uri: str, scopes: list[str], state: str, verifier: str
    ) -> str:
        return prepare_grant_uri(
            self.authority.endpoint("authorization"),
            self.credentials.client_id,
            "code",
            redirect_uri,
            scopes,
            state,
            code_challenge=create_s256_code_challenge(verifier),
            code_challenge_method="S256",
            resource=self.authority.resource,
        )

    def tokens(self, grant_type: str, **parameters: Any) -> Tokens:
        body = prepare_token_request(grant_type, resource=self.authority.resource, **parameters)
        status, reply = self._post("token", body)
        access, refresh = reply.get("access_token"), reply.get("refresh_token")
        if status != 200 or not isinstance(access, str):
            sent = (parameters.get(name) for name in ("code", "code_verifier", "refresh_token"))
            raise _refusal("a token", status, reply, self.credentials.secret, *sent)
        is_bearer = str(reply.get("token_type", "bearer")).lower() == "bearer"
        if not (is_bearer and access and access.isascii() and access.isprintable()):
            raise OAuthError("The authorization server sent something that is no bearer token.")
        return Tokens(
            access.strip(),
            refresh if isinstance(refresh, str) and refresh else parameters.get("refresh_token"),
            _seconds(reply.get("expires_in")),
            scopes_in(reply.get("scope")),
        )

    def revoke(self, tokens: Tokens) -> None:
        kind = "refresh_token" if tokens.refresh else "access_token"
        body, _ = prepare_revoke_token_request(tokens.refresh or tokens.access, kind)
        self._post("revocation", body)

    def _post(self, endpoint: str, body: str) -> tuple[int, Json]:
        own, methods = self.credentials, self.authority.supported("token_endpoint_auth_methods")
        usual = _POST if _POST in methods and _BASIC not in methods else _BASIC
        method = (own.auth_method or usual) if own.secret else _NONE
        form = {"content-type": "application/x-www-form-urlencoded"}
        url, headers, body = ClientAuth(own.client_id, own.secret, method).prepare(
            "POST", self.authority.endpoint(endpoint), form, body
        )
        return fetch("POST", url, Reach(self.authority.reach), headers=headers, content=body)


def client_metadata(name: str, redirect_uri: str) -> Json:
    return {
        "client_name": name,
        "redirect_uris": [redirect_uri],
        "grant_types": ["authorization_code", "refresh_token"],
        "response_types": ["code"],
        "token_endpoint_auth_method": _NONE,
        # OpenID providers take a redirect to plain http, as in development, only from native apps.
        "application_type": "web" if redirect_uri.startswith("https:") else "native",
    }


def register(authority: Authority, metadata: Json) -> Credentials:
    """Dynamic client registration, with a secret if the server deals in them."""
    methods = authority.supported("token_endpoint_auth_methods") or [_BASIC]
    method = next((each for each in (_POST, _BASIC) if each in methods), _NONE)
    metadata = metadata | {"token_endpoint_auth_method": method}
    address = authority.endpoint("registration")
    status, reply = fetch("POST", address, Reach(authority.reach), json=metadata)
    client_id, secret = reply.get("client_id"), reply.get("client_secret")
    method = reply.get("token_endpoint_auth_method") or method
    if status > 201 or not isinstance(client_id, str) or not isinstance(secret, str | None):
        raise _refusal("a client", status, reply)
    if method not in (_BASIC, _POST, _NONE):
        raise OAuthError(f"The authorization server wants {method!r:.60}, which we do not offer.")
    expires_at = reply.get("client_secret_expires_at")
    return Credentials(client_id, secret, method, expires_at if type(expires_at) is int else None)


def _refusal(what: str, status: int, reply: Json, *secrets: str | None) -> Exception:
    error = reply.get("error")
    said = f"{error or f'HTTP {status}'} {reply.get('error_description') or ''}"
    said = storable(Redactor("", {}, *secrets).text(said)[:300].strip())
    text = f"The authorization server refused {what}: {said}"
    # With no code of OAuth's it may be a gateway's answer, which says nothing of the grant.
    is_final = isinstance(error, str) and error not in _TRANSIENT
    return OAuthError(text, error) if is_final else McpUnavailable(text)


def _seconds(value: Any) -> float | None:
    try:
        return float(value) if 0 < float(value) < _LONGEST_LIFETIME else None
    except (TypeError, ValueError, OverflowError):
        return None
