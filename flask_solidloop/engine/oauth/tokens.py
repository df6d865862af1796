"""Gives a loop its principal's token: a stored one, a refreshed one, or a wait for consent."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple, replace

import sqlalchemy as sa
from sqlalchemy.orm import Session

from flask_solidloop.engine.oauth import consents, registrations
from flask_solidloop.engine.oauth.grants import Grant, digest, locked
from flask_solidloop.engine.oauth.principals import Owner
from flask_solidloop.engine.runtime import Runtime
from flask_solidloop.mcp.oauth.addresses import OAuthError
from flask_solidloop.mcp.oauth.channel import ProtectedServer
from flask_solidloop.mcp.oauth.client import OAuthClient, Tokens
from flask_solidloop.mcp.oauth.discovery import Authority, Challenge, discover
from flask_solidloop.mcp.server_errors import AuthorizationRequired, McpUnavailable
from flask_solidloop.store.models import OAuthGrant
from flask_solidloop.store.models.base import NOW
from flask_solidloop.store.queries import oauth


class StoredTokens:
    """The `TokenSource` of one operation on a server."""

    def __init__(self, runtime: Runtime, principal: object, server: ProtectedServer) -> None:
        self._runtime, self._server, self._options = runtime, server, server.oauth
        self._owner = Owner() if server.oauth.machine else Owner.of(principal)
        settings = server.oauth.client_id, server.oauth.issuer, sorted(server.oauth.scopes or ())
        self._key = digest(astuple(self._owner), server.name, server.url, settings)
        self._issued: str | None = None
        """The token that this operation itself has had issued."""

    def current(self) -> str | None:
        with _nothing_sent(), self._runtime.throttling.transaction() as session:
            row, is_due = oauth.grant(session, self._key)
        if not is_due:
            grant = row and Grant.read(self._runtime, row.key, row.secrets)
            return grant.tokens.access if grant else None
        with _nothing_sent(), locked(self._runtime, self._key) as session:
            row, grant, is_due = self._lock_grant(session)
            if row and grant and is_due:
                return self._refresh(session, row, grant)
            return grant.tokens.access if grant else None

    def after_refusal(self, token: str | None, challenge: Challenge) -> str | None:
        with _nothing_sent(), locked(self._runtime, self._key) as session:
            row, grant, _ = self._lock_grant(session)
            if row and grant:
                if grant.tokens.access != token:
                    return grant.tokens.access
                if challenge.error == "insufficient_scope":
                    is_fixed = self._options.scopes is not None
                    if is_fixed or set(challenge.scopes) <= set(grant.asked_scopes):
                        return None
                elif token != self._issued:
                    if fresh := self._refresh(session, row, grant):
                        return fresh
                elif self._options.machine:
                    return None
                else:  # It refuses a token that is brand new, so refreshing is no use.
                    session.delete(row)
            authority = discover(self._server.url, challenge, self._options.issuer)
            registrations.check_issuer(self._runtime, session, self._server, authority.issuer)
            scopes = self._scopes(authority, challenge, grant)
            if self._options.machine:
                return self._sign_in(session, authority, scopes)
            waitlist = consents.request(
                self._runtime, session, self._key, self._server, self._owner, authority, scopes
            )
        raise AuthorizationRequired(waitlist)

    def _lock_grant(self, session: Session) -> tuple[OAuthGrant | None, Grant | None, bool]:
        row, is_due = oauth.grant(session, self._key, for_update=True)
        return row, Grant.read(self._runtime, row.key, row.secrets) if row else None, is_due

    def _refresh(self, session: Session, row: OAuthGrant, grant: Grant) -> str | None:
        """Replace the access token. If that cannot be done any more, delete the grant."""
        own = registrations.configured(self._options)  # Its secret may have changed since.
        client, refresh = (
            OAuthClient(grant.authority, own or grant.credentials),
            grant.tokens.refresh,
        )
        tokens: Tokens | None
        try:
            if self._options.machine:
                tokens = client.tokens("client_credentials", scope=grant.asked_scopes)
            else:
                tokens = client.tokens("refresh_token", refresh_token=refresh) if refresh else None
        except OAuthError as error:
            is_client_refused = error.error in ("invalid_client", "unauthorized_client")
            if not error.error or (own and is_client_refused):
                raise  # The fault is not in the grant.
            if is_client_refused:
                registrations.forget(
                    self._runtime, session, grant.registration_key, grant.credentials
                )
            tokens = None
        if tokens is None:
            session.delete(row)
            session.flush()
            return None
        tokens = replace(tokens, scopes=tokens.scopes or grant.tokens.scopes)
        replace(grant, credentials=client.credentials, tokens=tokens).write(
            self._runtime, session, row
        )
        row.refreshed_at, self._issued = NOW, tokens.access
        return tokens.access

    def _sign_in(self, session: Session, authority: Authority, scopes: list[str]) -> str:
        own = registrations.configured(self._options)
        assert own is not None
        tokens = OAuthClient(authority, own).tokens("client_credentials", scope=scopes)
        grant = Grant(authority, own, tokens, scopes)
        grant.replace(self._runtime, session, self._key, self._server.name, self._owner)
        self._issued = tokens.access
        return tokens.access

    def _scopes(self, authority: Authority, challenge: Challenge, grant: Grant | None) -> list[str]:
        if self._options.scopes is not None:
            return self._options.scopes
        earlier = grant.asked_scopes if grant and grant.authority.issuer == authority.issuer else []
        return sorted({*earlier, *challenge.scopes} or authority.resource_scopes)


@contextmanager
def _nothing_sent() -> Iterator[None]:
    """A database error here is no interruption of the call, which has not gone out."""
    try:
        yield
    except (sa.exc.OperationalError, sa.exc.InternalError, sa.exc.TimeoutError) as error:
        cause = type(error.__cause__ or error).__name__
        raise McpUnavailable(f"Its token cannot be read or stored just now: {cause}.") from None
