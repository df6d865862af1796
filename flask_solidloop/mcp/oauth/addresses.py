"""Requests to the addresses that a server's metadata names, which the server may have made up."""

import socket
import time
from contextlib import closing
from enum import StrEnum
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import Any

import httpx

from flask_solidloop.decompression import pieces_of
from flask_solidloop.mcp import protocol
from flask_solidloop.mcp.http import thread_client
from flask_solidloop.mcp.protocol import Json
from flask_solidloop.mcp.server_errors import McpError, McpUnavailable

MAX_DOCUMENT_BYTES = 2**20
TIMEOUT = 15.0


class OAuthError(McpError):
    """A sign-in cannot go on. The MCP server has not acted on the request."""

    def __init__(self, message: str, error: str | None = None) -> None:
        super().__init__(message, status=401)
        self.error = error
        """The authorization server's own code, such as `invalid_grant`."""


class Reach(StrEnum):
    """Where a server's metadata may send us, besides to public addresses over https."""

    PUBLIC = "public"
    PRIVATE_HTTPS = "private_https"
    PRIVATE = "private"


def reach_of(server_url: str) -> Reach:
    url = httpx.URL(server_url)
    if any(address.is_global for address in resolve(url.host)):
        return Reach.PUBLIC
    # A name's owner can change its address between two lookups, but has no certificate for a
    # private host. So a server that DNS alone makes private gets no plain http.
    is_by_name = url.scheme == "https" and url.host != "localhost" and not _literal(url.host)
    return Reach.PRIVATE_HTTPS if is_by_name else Reach.PRIVATE


def check(address: object, reach: Reach) -> str:
    """Return the address if it may be used, and otherwise raise `OAuthError`."""
    try:
        url = httpx.URL(address if isinstance(address, str) else "")
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme in ("http", "https") and url.host and not url.userinfo:
        is_https = url.scheme == "https"
        allows_private = reach is Reach.PRIVATE or (is_https and reach is Reach.PRIVATE_HTTPS)
        if (is_https or allows_private) and all(
            is_https if found.is_global else allows_private and not found.is_link_local
            for found in resolve(url.host)
        ):
            return str(address)
    raise OAuthError(
        f"Its OAuth metadata names {address!r:.200}, which is no public https address."
    )


def resolve(host: str) -> list[IPv4Address | IPv6Address]:
    try:
        names = [host] if _literal(host) else [e[4][0] for e in socket.getaddrinfo(host, None)]
    except (OSError, UnicodeError):
        raise McpUnavailable(f"The name {host!r:.200} cannot be resolved.") from None
    return [getattr(found, "ipv4_mapped", None) or found for found in map(ip_address, names)]


def fetch(method: str, address: str, reach: Reach, **content: Any) -> tuple[int, Json]:
    """Return the status, and the body if that is a JSON object. No redirect is followed."""
    url, body = httpx.URL(check(address, reach)), bytearray()
    headers = {"accept": "application/json", **content.pop("headers", {})}
    timeout, deadline = httpx.Timeout(TIMEOUT).as_dict(), time.monotonic() + TIMEOUT
    request = httpx.Request(
        method, url, headers=headers, extensions={"timeout": timeout}, **content
    )
    try:
        with closing(thread_client().send(request, stream=True)) as response:
            for piece in pieces_of(response):
                body += piece
                if len(body) > MAX_DOCUMENT_BYTES:
                    raise OAuthError(f"{url.host} sent over {MAX_DOCUMENT_BYTES >> 20} MiB.")
                if time.monotonic() > deadline:
                    raise httpx.ReadTimeout("")
    except httpx.HTTPError as error:
        raise McpUnavailable(f"{url.host} cannot be reached: {type(error).__name__}.") from None
    if response.status_code in (408, 429) or response.is_server_error:
        raise McpUnavailable(f"{url.host} answered HTTP {response.status_code}.")
    document = protocol.decode(bytes(body))
    return response.status_code, document if isinstance(document, dict) else {}


def _literal(host: str) -> bool:
    try:
        ip_address(host)
    except ValueError:
        return False
    return True
