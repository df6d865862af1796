"""Streamable HTTP with a token from OAuth, which is replaced when the server refuses it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from flask_solidloop.mcp.http import Unauthorized
from flask_solidloop.mcp.oauth.discovery import Challenge
from flask_solidloop.mcp.oauth.options import OAuth
from flask_solidloop.mcp.transport import Channel, Exchange

MAX_TOKENS = 4
"""For one message. Each but the first is one that has just been issued, here or to another loop."""


@dataclass(frozen=True, slots=True)
class ProtectedServer:
    name: str
    url: str = field(repr=False)
    oauth: OAuth


class TokenSource(Protocol):
    """One principal's tokens for one server. Either method may raise `AuthorizationRequired`."""

    def current(self) -> str | None:
        """The token to send. With none, the server's refusal says where to get one."""

    def after_refusal(self, token: str | None, challenge: Challenge) -> str | None:
        """A token that may do better than the refused one, or `None` if none would."""


class OAuthChannel(Channel):
    def __init__(self, source: TokenSource, open_http: Callable[[str | None], Channel]) -> None:
        self._source, self._open_http = source, open_http
        self.redactor = open_http(None).redactor

    def send(self, exchange: Exchange) -> Any:
        token, session_id, tries = self._source.current(), exchange.session_id, 0
        while True:
            http, exchange.session_id, tries = self._open_http(token), session_id, tries + 1
            self.redactor = http.redactor
            try:
                return http.send(exchange)
            except Unauthorized as refusal:
                challenge = Challenge.parse(refusal.challenge)
                # Without a token, some gateways answer 403 where the protocol has 401.
                is_final = (
                    token and refusal.status == 403 and challenge.error != "insufficient_scope"
                )
                if is_final or tries == MAX_TOKENS:
                    raise
                if (token := self._source.after_refusal(token, challenge)) is None:
                    raise
