"""Finds, locks and deletes the rows of OAuth."""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm import Session

from flask_solidloop.store.models import OAuthConsent, OAuthGrant
from flask_solidloop.store.models.base import NOW, table_of
from flask_solidloop.store.queries import loops

TABLES = table_of(OAuthGrant), table_of(OAuthConsent)
# The holder makes a few HTTP requests. If it is frozen, the database takes the lock away.
_LOCK = sa.text("""
    SELECT set_config('lock_timeout', '30s', true), set_config('statement_timeout', '0', true),
        set_config('idle_in_transaction_session_timeout', '120s', true)""")


def lock(session: Session, key: str) -> None:
    """Take the lock of one grant or registration, which need not exist, for this transaction."""
    session.execute(_LOCK)
    number = sa.func.hashtextextended(f"solidloop oauth {key}", 0)
    session.execute(sa.select(sa.func.pg_advisory_xact_lock(number)))


def grant(
    session: Session, key: str, *, for_update: bool = False
) -> tuple[OAuthGrant | None, bool]:
    """The grant, and whether its access token is due to be replaced."""
    found = sa.select(OAuthGrant, OAuthGrant.refresh_at <= NOW).filter_by(key=key)
    row = session.execute(found.with_for_update() if for_update else found).first()
    return (row[0], bool(row[1])) if row else (None, False)


def open_consent(session: Session, grant_key: str) -> OAuthConsent | None:
    return session.scalar(sa.select(OAuthConsent).filter_by(grant_key=grant_key, given_at=None))


def lock_due_consents(session: Session) -> Sequence[OAuthConsent]:
    due = sa.select(OAuthConsent).where(OAuthConsent.check_at <= NOW)
    return session.scalars(due.limit(10).with_for_update(skip_locked=True)).all()


def delete_grants(connection: sa.Connection, **columns: str | None) -> Sequence[Any]:
    """Returns the key and the secrets of each."""
    grants = TABLES[0]
    deleting = grants.delete().filter_by(**columns)
    return connection.execute(deleting.returning(grants.c.key, grants.c.secrets)).all()


def is_of(
    table: sa.Table, subjects: Sequence[tuple[str, str]], texts: Sequence[str] = ()
) -> sa.ColumnElement[bool]:
    """Whether a row's principal is one of these rows of the host's, or one of these texts."""
    names = sa.literal([*map(" ".join, subjects), *texts], sa.ARRAY(sa.Text))
    is_text = table.c.subject_type.is_(None) & table.c.principal.in_(texts)
    return (table.c.principal == sa.any_(names)) & (is_text | loops.is_about(table, subjects))


def forget(
    connection: sa.Connection, subjects: Sequence[tuple[str, str]], texts: Sequence[str] = ()
) -> None:
    # Consents first: one that is being given is locked, and its grant is there after the wait.
    for table in reversed(TABLES):
        connection.execute(table.delete().where(is_of(table, subjects, texts)))
