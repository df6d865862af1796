"""Principals' connections to servers that use OAuth. None of it is public.

A column called `secrets` is encrypted: see `engine/oauth/keyring.py`.
"""

from datetime import datetime

import sqlalchemy as sa
from flask import current_app, has_request_context, url_for
from sqlalchemy.dialects.postgresql import ARRAY
from sqlalchemy.orm import Mapped, Session, mapped_column

from flask_solidloop.errors import ConfigurationError
from flask_solidloop.store.models.base import About, Base, Stamp, where_set

LINK_ENDPOINT = "solidloop_oauth"
"""The key of `app.extensions` that has the endpoint of `oauth_blueprint`'s link."""


class Encrypted:
    key: Mapped[str] = mapped_column(primary_key=True, sort_order=-1)
    secrets: Mapped[str]
    created_at: Mapped[Stamp]


class OfPrincipal(About):
    principal: Mapped[str | None]
    """Its text, or the name of its row. `None` where the app signs in as itself."""
    server: Mapped[str]


class OAuthGrant(Base, Encrypted, OfPrincipal):
    """A principal's tokens for a server. `key` is a digest of both, and of the `OAuth` options."""

    __tablename__ = "oauth_grants"
    __table_args__ = (sa.Index("oauth_grants_by_principal", "principal"),)

    issuer: Mapped[str]
    scopes: Mapped[list[str]] = mapped_column(ARRAY(sa.Text))
    refresh_at: Mapped[datetime | None]
    """Shortly before the access token expires."""
    refreshed_at: Mapped[datetime | None]


class OAuthConsent(Base, Encrypted, OfPrincipal):
    """A request that a principal connect their account. Its random `key` is in the link."""

    __tablename__ = "oauth_consents"
    __table_args__ = (
        sa.Index("oauth_consents_by_principal", "principal"),
        sa.Index("oauth_consents_by_grant_key", "grant_key"),
        where_set("oauth_consents_by_check_at", "check_at"),
    )

    grant_key: Mapped[str]
    given_at: Mapped[datetime | None]
    check_at: Mapped[datetime | None]
    """Once it is given: when a worker next looks for steps that still wait for it."""


class OAuthRegistration(Base, Encrypted):
    """The app's client at one authorization server."""

    __tablename__ = "oauth_registrations"

    issuer: Mapped[str]


_AWAITED = sa.text("""
    WITH RECURSIVE family AS (
        SELECT id, waits_on FROM solid_loop.loops WHERE id = :loop
        UNION ALL SELECT child.id, child.waits_on FROM solid_loop.loops child
        JOIN family ON parent_id = family.id WHERE waiting_for = 'authorization')
    SELECT * FROM solid_loop.oauth_consents WHERE given_at IS NULL AND key IN (
        SELECT split_part(waits_on, 'authorization ', 2) FROM family
        UNION ALL SELECT split_part(calls.waits_on, 'authorization ', 2)
        FROM solid_loop.tool_calls calls JOIN family ON loop_id = family.id)
    ORDER BY created_at LIMIT 1""")


def awaited_consent(session: Session, loop_id: int) -> OAuthConsent | None:
    """The oldest consent that a step of this loop, or of a descendant, waits for."""
    found: OAuthConsent | None = session.scalar(
        sa.select(OAuthConsent).from_statement(_AWAITED), {"loop": loop_id}
    )
    return found


def link_to(consent_key: str) -> str:
    """A whole URL where Flask knows the app's host, and otherwise a path."""
    if (endpoint := current_app.extensions.get(LINK_ENDPOINT)) is None:
        raise ConfigurationError(
            "The app has no page where people connect their accounts. Register "
            "solidloop.oauth_blueprint(principal=...)."
        )
    if has_request_context() or current_app.config["SERVER_NAME"]:
        return url_for(endpoint, key=consent_key, _external=True)
    paths = current_app.url_map.bind("", current_app.config["APPLICATION_ROOT"])
    return paths.build(endpoint, {"key": consent_key})
