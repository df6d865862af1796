"""Builds the HTTP request for a prompt."""

from __future__ import annotations

import re
from typing import Any
from urllib.parse import unquote

import httpx
from pydantic_core import PydanticSerializationError, to_json
from werkzeug.datastructures import Authorization

from flask_solidloop.content import storable_json
from flask_solidloop.errors import ConfigurationError
from flask_solidloop.llm.chat import ModelRequest
from flask_solidloop.llm.dialect import JSON, Target
from flask_solidloop.llm.dialects.cloud import CloudDialect
from flask_solidloop.llm.provider import (
    Provider,
    address_of,
    may_sign_in,
)

_CONNECT_SECONDS = 10
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
# Uncompressed, so that a stream is not held back and its size is what it seems.
_HEADERS = {
    "content-type": "application/json",
    "accept-encoding": "identity",
    "user-agent": "flask-solidloop",
}


def http_request(provider: Provider, request: ModelRequest, key: str | None) -> httpx.Request:
    dialect, address = provider.dialect, address_of(provider)
    base_url = f"{address.scheme}://{address.netloc.rpartition('@')[2]}{address.path.rstrip('/')}"
    target = Target(base_url, provider.model, provider.stream)
    url = dialect.url(target)
    if address.query:
        url += ("&" if "?" in url else "?") + address.query

    headers = dict(_HEADERS)
    if address.username:
        login: JSON = {
            "username": unquote(address.username),
            "password": unquote(address.password or ""),
        }
        headers["authorization"] = Authorization("basic", login).to_header()
    for name, value in (*dialect.headers(target, key).items(), *request.headers.items()):
        name = str(name).strip()
        if not _HEADER_NAME.fullmatch(name):
            # It is left out, since it may be a whole line with a key in it.
            raise ConfigurationError("A key of headers= is no header's name, such as 'x-team'.")
        if not (isinstance(value, str) and value.isascii() and value.strip().isprintable()):
            raise ConfigurationError(f"The header {name!r} must be one line of ASCII text.")
        headers[name.lower()] = value.strip()

    body = _with_params(dialect.encode(request, target), request.params)
    if isinstance(dialect, CloudDialect):
        body = dialect.adapt(body, headers)
    wait = provider.read_timeout
    timeout = {"connect": _CONNECT_SECONDS, "read": wait, "write": wait, "pool": wait}
    try:
        return httpx.Request(
            "POST", url, headers=headers, content=_json(body), extensions={"timeout": timeout}
        )
    except httpx.InvalidURL:
        raise ConfigurationError(f"The base_url of {provider!r} is not a valid URL.") from None


def sign_in(provider: Provider, request: httpx.Request) -> None:
    """Check a cloud's settings, and add its credentials to a request that has no key."""
    if isinstance(provider.dialect, CloudDialect):
        signs_in = "authorization" not in request.headers and may_sign_in(provider)
        provider.dialect.check(signs_in=signs_in)
        if signs_in:
            provider.dialect.sign_in(request)


def _with_params(body: JSON, params: JSON) -> JSON:
    """The history stays last, so that each request begins with the bytes of the one before."""
    if not params:
        return body
    history = next(reversed(body))
    merged = _merged(body, params)
    if history in merged:
        merged[history] = merged.pop(history)
    return merged


def _merged(ours: JSON, theirs: JSON) -> JSON:
    """Objects merge, lists join, and `None` removes a key of ours."""
    merged = dict(ours)
    for key, value in theirs.items():
        mine: Any = merged.get(key)
        if value is None and key in merged:
            del merged[key]
        elif isinstance(value, dict) and isinstance(mine, dict):
            merged[key] = _merged(mine, value)
        elif isinstance(value, list) and isinstance(mine, list):
            merged[key] = [item for item in value if item not in mine] + mine
        else:
            merged[key] = value
    return merged


def _json(body: JSON) -> bytes:
    try:
        return to_json(body, inf_nan_mode="null")
    except (PydanticSerializationError, UnicodeError):
        # Stored text is clean, but a system prompt or a middleware may bring a lone surrogate.
        body = storable_json(body)
    try:
        return to_json(body, inf_nan_mode="null")
    except PydanticSerializationError as error:
        raise ConfigurationError(f"The request's params must be JSON. {error}") from None
