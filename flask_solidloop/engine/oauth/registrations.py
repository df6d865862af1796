"""The app's credentials at authorization servers. None is ever shown to another issuer."""

import time
from dataclasses import asdict

from sqlalchemy.dialects.postgresql import insert
from sqlalchemy.orm import Session

from flask_solidloop.engine.oauth import keyring
from flask_solidloop.engine.oauth.grants import digest, locked
from flask_solidloop.engine.runtime import Runtime
from flask_solidloop.mcp.oauth.addresses import OAuthError
from flask_solidloop.mcp.oauth.channel import ProtectedServer
from flask_solidloop.mcp.oauth.client import Credentials, register
from flask_solidloop.mcp.oauth.discovery import Authority
from flask_solidloop.mcp.oauth.options import OAuth
from flask_solidloop.mcp.protocol import Json
from flask_solidloop.store.models import OAuthRegistration


def configured(options: OAuth) -> Credentials | None:
    return Credentials(options.client_id, options.client_secret) if options.client_id else None


def check_issuer(runtime: Runtime, session: Session, server: ProtectedServer, issuer: str) -> None:
    """Keep the host's own client with the first issuer that its server named."""
    if not server.oauth.client_id or server.oauth.issuer:
        return
    key = digest("configured", server.url, server.oauth.client_id)
    row = {"key": key, "issuer": issuer, "secrets": keyring.encrypt(runtime, key, {})}
    session.execute(insert(OAuthRegistration).values(row).on_conflict_do_nothing())
    if (first := session.get_one(OAuthRegistration, key).issuer) != issuer:
        raise OAuthError(
            f"It now names the authorization server {issuer:.200}, and its client_id belongs to "
            f"{first}. If the change is right, pass issuer= to OAuth."
        )


def registered(runtime: Runtime, authority: Authority, metadata: Json) -> tuple[str, Credentials]:
    """The app's client for this issuer and redirect URI, which is registered on first use."""
    key = digest("registered", authority.issuer, metadata["redirect_uris"])
    with locked(runtime, key) as session:
        found = _read(runtime, session.get(OAuthRegistration, key))
        if not found or 0 < (found.expires_at or 0) < time.time():
            found = register(authority, metadata)
            secrets = keyring.encrypt(runtime, key, asdict(found))
            session.merge(OAuthRegistration(key=key, issuer=authority.issuer, secrets=secrets))
    return key, found


def forget(runtime: Runtime, session: Session, key: str | None, refused: Credentials) -> None:
    """Drop a registration that its issuer no longer knows, unless it has been replaced already."""
    row = session.get(OAuthRegistration, key, with_for_update=True) if key else None
    if row and _read(runtime, row) == refused:
        session.delete(row)


def _read(runtime: Runtime, row: OAuthRegistration | None) -> Credentials | None:
    found = row and keyring.decrypt(runtime, row.key, row.secrets)
    return Credentials(**found) if found else None
