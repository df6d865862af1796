"""`OAuth`, the option of an `HttpServer`."""

import re
from collections.abc import Iterable
from functools import cache
from importlib.util import find_spec

from flask_solidloop.errors import ConfigurationError

SCOPE = re.compile(r"[!#-\[\]-~]+")
"""The characters that RFC 6749 allows in one scope."""


class OAuth:
    """Has an `HttpServer` get its tokens by OAuth. Each principal connects their own account.

    Args:
        scopes: The only scopes to ask for. By default those that the server says it needs.
        client_id: That of a client which you registered yourself. By default the app registers.
        client_secret: That client's secret, if it has one.
        issuer: The only authorization server to use. By default the one that the server names.
        machine: Sign in as the app itself, with the client credentials grant. Nobody is asked.
    """

    def __init__(
        self,
        *,
        scopes: str | Iterable[str] | None = None,
        client_id: str | None = None,
        client_secret: str | None = None,
        issuer: str | None = None,
        machine: bool = False,
    ) -> None:
        require_extra()
        self.scopes = None if scopes is None else checked_scopes(scopes)
        self.client_id = _text("client_id", client_id)
        self.client_secret = _text("client_secret", client_secret)
        self.issuer = _text("issuer", issuer)
        self.machine = machine
        if self.client_secret and not self.client_id:
            raise ConfigurationError("OAuth has a client_secret, so it needs its client_id too.")
        if machine and not self.client_secret:
            raise ConfigurationError("OAuth(machine=True) needs a client_id and a client_secret.")

    def __repr__(self) -> str:
        return f"<OAuth {self.client_id or 'with no client_id'}>"


@cache
def require_extra() -> None:
    if find_spec("authlib") is None:
        raise ConfigurationError('OAuth needs its extra: install "flask-solidloop[oauth]".')


def checked_scopes(scopes: str | Iterable[str]) -> list[str]:
    listed = (
        list(scopes) if isinstance(scopes, Iterable) and not isinstance(scopes, str) else [scopes]
    )
    if all(isinstance(each, str) for each in listed):
        found = [scope.strip(",") for each in listed for scope in each.split() if scope.strip(",")]
        if all(map(SCOPE.fullmatch, found)):
            return list(dict.fromkeys(found))
    raise ConfigurationError(
        f'scopes must be like ["issues:read", "issues:write"], not {scopes!r}.'
    )


def _text(name: str, value: object) -> str | None:
    if value is None or (isinstance(value, str) and re.fullmatch(r"[ -~]+", value.strip())):
        return value and value.strip()
    raise ConfigurationError(f"The {name} of OAuth must be one line of ASCII text, or None.")
