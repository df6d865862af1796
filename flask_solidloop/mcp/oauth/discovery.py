"""Finds a server's authorization server, from its challenge and the metadata of both."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import urlsplit

import httpx
from werkzeug.http import parse_dict_header

from flask_solidloop.mcp.oauth.addresses import OAuthError, Reach, check, fetch, reach_of
from flask_solidloop.mcp.oauth.options import SCOPE
from flask_solidloop.mcp.protocol import Json

RESOURCE_METADATA = "/.well-known/oauth-protected-resource"
_OAUTH, _OPENID = "/.well-known/oauth-authorization-server", "/.well-known/openid-configuration"


@dataclass(frozen=True, slots=True)
class Challenge:
    """The parameters of a `WWW-Authenticate: Bearer` header."""

    error: str | None = None
    scopes: list[str] = field(default_factory=list)
    metadata_url: str | None = None

    @classmethod
    def parse(cls, header: str) -> Self:
        start = f" {header.lower().replace(',', ' ')} ".find(" bearer ")
        found = parse_dict_header(header[start + len("bearer ") :]) if start >= 0 else {}
        found = {name.lower(): value for name, value in reversed(found.items())}
        return cls(
            found.get("error"), scopes_in(found.get("scope")), found.get("resource_metadata")
        )


@dataclass(frozen=True, slots=True)
class Authority:
    """An authorization server, and the resource that we ask it for tokens to."""

    issuer: str
    metadata: Json
    reach: str
    resource: str
    resource_scopes: list[str]

    def endpoint(self, name: str) -> str:
        if not (address := self.metadata.get(f"{name}_endpoint")):
            raise OAuthError(f"The authorization server {self.issuer} has no {name} endpoint.")
        return check(address, Reach(self.reach))

    def supported(self, name: str) -> list[str]:
        listed = self.metadata.get(f"{name}_supported")
        return listed if isinstance(listed, list) else []


def discover(server_url: str, challenge: Challenge, issuer: str | None) -> Authority:
    """`issuer` is the only one that the host accepts, if it has named one."""
    url, reach = httpx.URL(server_url), reach_of(server_url)
    origin, path = _origin(url), url.raw_path.decode().partition("?")[0].rstrip("/")
    places = [origin + RESOURCE_METADATA + path, origin + RESOURCE_METADATA]
    found = _first(
        [challenge.metadata_url] if challenge.metadata_url else places, reach, "resource"
    )
    if found is None:  # In the revision 2025-03-26, a server is its own authorization server.
        found = {"resource": origin + path, "authorization_servers": [issuer or origin]}
    resource, named = found.get("resource"), found.get("authorization_servers")
    if not isinstance(resource, str) or not _covers(resource, origin + path):
        raise OAuthError(f"Its OAuth metadata is that of another resource, {resource!r:.200}.")
    if not isinstance(named, list) or not named:
        raise OAuthError("Its OAuth metadata names no authorization server.")
    if issuer and not any(_is_same_issuer(issuer, each) for each in named):
        raise OAuthError(f"It names the authorization server {named[0]!r:.200}, not {issuer}.")
    metadata = issuer_metadata(issuer or named[0], reach)
    scopes = scopes_in(found.get("scopes_supported"))
    return Authority(metadata["issuer"], metadata, reach, resource, scopes)


def issuer_metadata(issuer: str, reach: Reach, having: str = "issuer") -> Json:
    url = httpx.URL(check(issuer, reach))
    origin, path = _origin(url), urlsplit(issuer).path.rstrip("/")
    found = _first(
        [origin + _OAUTH + path, origin + _OPENID + path, origin + path + _OPENID], reach, having
    )
    if found is None:
        raise OAuthError(
            f"The authorization server {issuer:.200} publishes no metadata with its {having}."
        )
    if not _is_same_issuer(issuer, found.get("issuer")):
        raise OAuthError(
            f"The metadata of {issuer:.200} names another issuer, {found.get('issuer')!r:.200}."
        )
    return found


def scopes_in(value: object) -> list[str]:
    listed = value.split() if isinstance(value, str) else value if isinstance(value, list) else []
    return [scope for scope in listed if isinstance(scope, str) and SCOPE.fullmatch(scope)]


def _first(addresses: Iterable[str], reach: Reach, having: str) -> Json | None:
    for address in dict.fromkeys(addresses):
        status, document = fetch("GET", address, reach)
        if status == 200 and having in document:
            return document
    return None


def _origin(url: httpx.URL) -> str:
    return f"{url.scheme}://{url.netloc.decode()}"


def _covers(resource: str, endpoint: str) -> bool:
    """Whether the resource is the endpoint, or a path above it."""
    try:
        url = httpx.URL(resource)
    except httpx.InvalidURL:
        return False
    path = url.raw_path.decode().partition("?")[0].rstrip("/")
    return f"{endpoint}/".startswith(f"{_origin(url)}{path}/")


def _is_same_issuer(expected: str, found: object) -> bool:
    """Issuers are compared as text. Only a bare origin is the same with a slash and without."""
    bare = expected.removesuffix("/")
    return found == expected or (bare.count("/") == 2 and found in (bare, f"{bare}/"))
