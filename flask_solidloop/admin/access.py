"""Decides who may use the admin, and from where. Whatever is in doubt is refused."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from flask import Request, current_app, request
from werkzeug.wrappers import Response

from flask_solidloop.admin.operator import RIGHTS, Operator
from flask_solidloop.content import storable
from flask_solidloop.errors import ConfigurationError
from flask_solidloop.mcp.event_loop import awaited
from flask_solidloop.mcp.signature import accepts
from flask_solidloop.store.subjects import unwrap
from flask_solidloop.web.auth import authenticate
from flask_solidloop.web.loopback import is_loopback_address, is_loopback_host

AdminAuth: TypeAlias = Callable[[Request], Any]

GUARD_KEY = "solidloop.admin"
LONGEST_NAME = 200

_PROXY_HEADERS = ("forwarded", "x-forwarded-", "x-real-ip", "via")


@dataclass
class AccessGuard:
    """Holds the host's `admin_auth` function, and applies it to the current request."""

    auth: AdminAuth | None = None

    def guard_with(self, auth: AdminAuth) -> None:
        if not accepts(auth, "request"):
            raise ConfigurationError(
                "@solidloop.admin_auth goes above a function of (request) that returns the "
                "signed-in user."
            )
        self.auth = auth

    def visitor(self) -> Operator | Response | None:
        """The operator, whose name is text. Or else the host's own response, or `None`."""
        if self.auth is None:
            return Operator("developer", can=RIGHTS) if _is_local_debugging() else None
        answer = unwrap(awaited(self.auth(unwrap(request))))
        match answer:
            case Response() | (_, int(), *_):
                return current_app.make_response(answer)
        given = answer if isinstance(answer, Operator) else Operator(answer, can=RIGHTS)
        name = _name_of(unwrap(given.name))
        return Operator(name, can=given.can, tenants=given.tenants) if name else None


def _name_of(person: object) -> str | None:
    """`None` for whatever is no person, such as an anonymous user."""
    match person:
        case True:
            return "admin"
        case str() if len(person) > LONGEST_NAME or "\n" in person or "</" in person:
            return None  # That is a rendered page, such as a login form.
        case Operator() | [Operator(), *_]:
            return None  # Taken for a name, it would lose its limits.
    caller = authenticate(lambda token, request: person, None, request)
    return storable(caller.name) if caller else None


def _is_local_debugging() -> bool:
    """Whether a debug app is asked directly from its own machine.

    The Host check stops DNS rebinding, and the header check a proxy on this machine.
    """
    return bool(
        current_app.debug
        and is_loopback_address(request.remote_addr or "")
        and is_loopback_host(request.headers.get("Host", ""))
        and not any(name.lower().startswith(_PROXY_HEADERS) for name, _ in request.headers)
    )
