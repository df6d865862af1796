"""Authenticates the callers of an MCP endpoint. Whatever is in doubt is refused."""

from __future__ import annotations

import hashlib
import hmac
import inspect
import json
import logging
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias
from uuid import UUID

import sqlalchemy as sa
from flask import Request
from pydantic_core import to_jsonable_python
from sqlalchemy.orm import Query
from werkzeug.exceptions import HTTPException
from werkzeug.wrappers import Response

from flask_solidloop.errors import ConfigurationError
from flask_solidloop.mcp.event_loop import awaited
from flask_solidloop.mcp.signature import accepts
from flask_solidloop.store import subjects
from flask_solidloop.web.loopback import is_loopback_host

Auth: TypeAlias = Callable[[str | None, Request], Any]

logger = logging.getLogger("flask_solidloop")

# These are true whether or not they would find anybody.
_UNFINISHED = (Iterator, Query, sa.Executable)
_BEARER = re.compile(r"(?i:bearer) +([!-~][ -~]*)")
_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://[^/*?#\s]+")


class Challenged(HTTPException):
    """A refusal by one of our own `auth` functions, with its `WWW-Authenticate` header."""

    def __init__(self, status: int, why: str, challenge: str | None = None) -> None:
        super().__init__(why)
        self.code = status
        self.headers = {"WWW-Authenticate": challenge} if challenge else {}

    def get_headers(self, *_: Any, **__: Any) -> list[tuple[str, str]]:
        return [*super().get_headers(), *self.headers.items()]


def bearer_token(secret: str) -> Auth:
    """Make an `auth` that admits whoever sends `secret`, as the principal `"bearer_token"`."""
    if not isinstance(secret, str) or not _BEARER.fullmatch(f"Bearer {secret.strip()}"):
        raise ConfigurationError(
            "bearer_token needs a secret of ASCII text, and it cannot be empty. Make one with "
            "python -c 'import secrets; print(secrets.token_urlsafe())'."
        )
    # Digests, so that the time of a comparison does not tell the secret's length either.
    expected = hashlib.sha256(secret.strip().encode()).digest()

    def auth(token: str | None, request: Request) -> str | None:
        given = hashlib.sha256((token or "").encode()).digest()
        return "bearer_token" if hmac.compare_digest(given, expected) else None

    return auth


def checked_auth(auth: Auth) -> Auth:
    if not accepts(auth, "token", "request"):
        raise ConfigurationError(
            "auth must be a function of (token, request) that returns who is calling, "
            "such as auth=bearer_token(secret)."
        )
    return auth


def checked_origins(origins: Iterable[str]) -> frozenset[str]:
    listed = origins.replace(",", " ").split() if isinstance(origins, str) else origins
    found = frozenset(map(_as_browsers_send, listed))
    for origin in found:
        if not _ORIGIN.fullmatch(origin):
            raise ConfigurationError(
                f"{origin!r} is not an origin. List each in full, as 'https://app.example.com'."
            )
    return found


def is_allowed(origin: str | None, allowed: Collection[str]) -> bool:
    """Whether this Origin may call. Any other page could use its visitor's cookies."""
    if origin is None or origin in allowed:
        return True
    scheme, _, host = origin.partition("://")
    return scheme in ("http", "https") and is_loopback_host(host)


def token_of(request: Request) -> str | None:
    bearer = _BEARER.fullmatch(request.headers.get("Authorization", "").strip())
    return bearer[1] if bearer else None


@dataclass(frozen=True, slots=True)
class Caller:
    principal: Any = field(repr=False)
    name: str
    identity: str = field(repr=False)
    """Equal for two requests only if their principals are."""
    subject_type: str | None = None
    subject_id: str | None = None


def authenticate(auth: Auth, token: str | None, request: Request) -> Caller | None:
    principal = subjects.unwrap(awaited(auth(token, request)))
    if is_refusal(principal):
        return None
    if isinstance(principal, str | int | UUID):
        return Caller(principal, str(principal), repr(principal))
    if subjects.is_row(principal):
        subject = subjects.identify(principal)
        return Caller(principal, " ".join(subject), repr(subject), *subject)
    # Its fields may hold credentials, so they go into the digest only.
    identity = json.dumps(to_jsonable_python(principal, fallback=_identifying_data), sort_keys=True)
    digest = hashlib.sha256(identity.encode()).hexdigest()
    return Caller(principal, f"{type(principal).__name__} {digest[:8]}", identity)


def is_refusal(value: Any) -> bool:
    """Whether `auth` refused, also with a truthy value such as a response or an anonymous user."""
    if isinstance(value, _UNFINISHED) or inspect.isroutine(value):
        logger.error(
            "An auth function returned a %s, so the caller is refused. Return who is calling, as "
            "with .first(), or None.",
            type(value).__name__,
        )
        return True
    if not value or isinstance(value, Response | BaseException) or type(value) is tuple:
        return True
    is_authenticated = getattr(value, "is_authenticated", True)
    return not (awaited(is_authenticated()) if callable(is_authenticated) else is_authenticated)


def _identifying_data(value: Any) -> Any:
    if subjects.is_row(value):
        return subjects.identify(value)
    if hasattr(value, "get_id"):  # Flask-Login's
        return value.get_id()
    return getattr(value, "__dict__", None) or repr(value)


def _as_browsers_send(origin: str) -> str:
    origin = origin.strip().rstrip("/").lower()
    return origin.removesuffix(":443" if origin.startswith("https:") else ":80")
