"""A worker's request that a principal connect their account. All of their loops share one."""

import secrets
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from sqlalchemy.orm import Session

from flask_solidloop.engine.oauth import keyring, registrations
from flask_solidloop.engine.oauth.principals import Owner
from flask_solidloop.engine.runtime import Runtime
from flask_solidloop.mcp.oauth.addresses import OAuthError
from flask_solidloop.mcp.oauth.channel import ProtectedServer
from flask_solidloop.mcp.oauth.client import Credentials
from flask_solidloop.mcp.oauth.discovery import Authority
from flask_solidloop.store.models import OAuthConsent
from flask_solidloop.store.queries import oauth, waitlists


@dataclass(slots=True, repr=False)
class Consent:
    """What a row of `oauth_consents` keeps encrypted. The web process needs no agent beside it."""

    authority: Authority
    scopes: list[str]
    credentials: Credentials | None
    """Those that the host has configured."""
    attempts: list[dict[str, Any]] = field(default_factory=list)
    """One for each time that the link was opened: see `sign_in.Attempt`."""

    @classmethod
    def read(cls, runtime: Runtime, row: OAuthConsent) -> Self | None:
        if not (found := keyring.decrypt(runtime, row.key, row.secrets)):
            return None
        own = found["credentials"] and Credentials(**found["credentials"])
        return cls(Authority(**found["authority"]), found["scopes"], own, found["attempts"])

    def write(self, runtime: Runtime, row: OAuthConsent) -> None:
        row.secrets = keyring.encrypt(runtime, row.key, asdict(self))


def request(
    runtime: Runtime,
    session: Session,
    grant_key: str,
    server: ProtectedServer,
    owner: Owner,
    authority: Authority,
    scopes: list[str],
) -> str:
    """Open a consent, or bring the open one up to date. Returns its waitlist."""
    own = registrations.configured(server.oauth)
    _check(authority, has_client=own is not None)
    row = oauth.open_consent(session, grant_key)
    earlier = row and Consent.read(runtime, row)
    consent = Consent(authority, scopes, own)
    if earlier and earlier.authority.issuer == authority.issuer:
        consent.scopes, consent.attempts = sorted({*earlier.scopes, *scopes}), earlier.attempts
    row = row or OAuthConsent(
        key=secrets.token_hex(16), grant_key=grant_key, server=server.name, **asdict(owner)
    )
    consent.write(runtime, row)
    session.add(row)
    return waitlists.name_of_consent(row.key)


def _check(authority: Authority, *, has_client: bool) -> None:
    """Raise now what would otherwise stop the person halfway."""
    for name in "authorization", "token":
        authority.endpoint(name)
    if "S256" not in authority.supported("code_challenge_methods"):
        raise OAuthError(f"{authority.issuer} does not offer PKCE with S256, which MCP requires.")
    ways = "registration_endpoint", "client_id_metadata_document_supported"
    if not has_client and not any(map(authority.metadata.get, ways)):
        raise OAuthError(
            f"{authority.issuer} does not let apps register themselves. Register one there, and "
            "pass its client_id to OAuth."
        )
