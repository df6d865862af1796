"""The person's part of a consent: from our link to the authorization server, and back."""

import hmac
import secrets
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass

from sqlalchemy.orm import Session

from flask_solidloop.engine.oauth import keyring, registrations
from flask_solidloop.engine.oauth.consents import Consent
from flask_solidloop.engine.oauth.grants import Grant, locked
from flask_solidloop.engine.oauth.principals import Owner
from flask_solidloop.engine.runtime import Runtime
from flask_solidloop.errors import SolidLoopError
from flask_solidloop.mcp.oauth.addresses import OAuthError
from flask_solidloop.mcp.oauth.client import Credentials, OAuthClient
from flask_solidloop.mcp.protocol import Json
from flask_solidloop.store.models import OAuthConsent
from flask_solidloop.store.models.base import NOW

ATTEMPT_SECONDS = 1800
MAX_ATTEMPTS = 5
_STALE = "This sign-in has expired, or was used already."


class Refused(SolidLoopError):
    """The link or the callback is not accepted. The text is for the person."""

    def __init__(self, status: int, text: str) -> None:
        super().__init__(text)
        self.status = status


@dataclass(frozen=True, slots=True, repr=False)
class Attempt:
    state: str
    verifier: str
    expires_at: float
    redirect_uri: str
    scopes: list[str]
    credentials: Json
    registration_key: str | None
    next_url: str | None


def find(runtime: Runtime, key: str, owner: Owner) -> OAuthConsent:
    with runtime.throttling.transaction() as session:
        row = session.get(OAuthConsent, key) if key.isascii() and key.isalnum() else None
    if row is None:
        raise Refused(404, "This link is not valid any more.")
    if Owner.stored_in(row) != owner:
        raise Refused(403, "This link was made for someone else.")
    return row


def begin(
    runtime: Runtime, row: OAuthConsent, metadata: Json, document: str | None, next_url: str | None
) -> str:
    """Return where to send the person. `metadata` describes the app, as the URL `document` does."""
    with _open(runtime, row) as (_, row, consent):
        authority, own, registration_key = consent.authority, consent.credentials, None
        if not own and document and authority.metadata.get("client_id_metadata_document_supported"):
            own = Credentials(document)
        elif not own:
            registration_key, own = registrations.registered(runtime, authority, metadata)
        scopes = consent.scopes
        if scopes and "offline_access" in authority.supported("scopes"):
            scopes = sorted({*scopes, "offline_access"})
        attempt = Attempt(
            state=f"{row.key}.{secrets.token_urlsafe(24)}",
            verifier=secrets.token_urlsafe(48),
            expires_at=time.time() + ATTEMPT_SECONDS,
            redirect_uri=metadata["redirect_uris"][0],
            scopes=scopes,
            credentials=asdict(own),
            registration_key=registration_key,
            next_url=next_url,
        )
        consent.attempts = [*consent.attempts, asdict(attempt)][-MAX_ATTEMPTS:]
        consent.write(runtime, row)
        return OAuthClient(authority, own).authorization_url(
            attempt.redirect_uri, scopes, attempt.state, attempt.verifier
        )


def finish(runtime: Runtime, row: OAuthConsent, response: Mapping[str, str]) -> str | None:
    """Exchange the code of an authorization response. Returns the attempt's `next_url`."""
    with _open(runtime, row) as (session, row, consent):
        attempt, authority = _attempt(consent, response["state"]), consent.authority
        # RFC 9207: a response from another authorization server must not reach this one.
        always_has_issuer = authority.metadata.get("authorization_response_iss_parameter_supported")
        if response.get("iss", None if always_has_issuer else authority.issuer) != authority.issuer:
            raise Refused(400, "The answer came from another authorization server than we asked.")
        if "error" in response or not response.get("code"):
            raise Refused(400, "Access was not granted.")
        client = OAuthClient(authority, Credentials(**attempt.credentials))
        try:
            tokens = client.tokens(
                "authorization_code",
                code=response["code"],
                redirect_uri=attempt.redirect_uri,
                code_verifier=attempt.verifier,
            )
        except OAuthError as error:
            if error.error in ("invalid_client", "unauthorized_client"):
                registrations.forget(runtime, session, attempt.registration_key, client.credentials)
                session.commit()
            raise
        grant = Grant(
            authority, client.credentials, tokens, attempt.scopes, attempt.registration_key
        )
        grant.replace(runtime, session, row.grant_key, row.server, Owner.stored_in(row))
        row.given_at = row.check_at = NOW
        row.secrets = keyring.encrypt(runtime, row.key, {})
    return attempt.next_url


@contextmanager
def _open(runtime: Runtime, seen: OAuthConsent) -> Iterator[tuple[Session, OAuthConsent, Consent]]:
    with locked(runtime, seen.grant_key) as session:
        row = session.get(OAuthConsent, seen.key, with_for_update=True)
        if not row or not (consent := Consent.read(runtime, row)):
            raise Refused(400, _STALE)
        yield session, row, consent


def _attempt(consent: Consent, state: str) -> Attempt:
    for attempt in (Attempt(**each) for each in consent.attempts):
        is_this = hmac.compare_digest(attempt.state.encode(), state.encode(errors="replace"))
        if is_this and attempt.expires_at > time.time():
            return attempt
    raise Refused(400, _STALE)
