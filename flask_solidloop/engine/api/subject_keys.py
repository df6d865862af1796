"""Detaches loops from a deleted subject, so that a later row with its key does not get them.

It watches each flush of `db.session`. A key that the database or a UUID generates is never used
twice, so rows with such keys cost no statement.
"""

from typing import Any
from uuid import UUID

import sqlalchemy as sa
from flask import current_app
from sqlalchemy.orm import InstanceState, Session

from flask_solidloop.engine.runtime import current_runtime
from flask_solidloop.store import subjects
from flask_solidloop.store.models.oauth import LINK_ENDPOINT
from flask_solidloop.store.queries import loops, oauth, roles


def before_flush(session: Session, *_: object) -> None:
    if "solidloop" not in current_app.extensions:  # Another app may share this `db`.
        return
    # A new row's key is watched too, since the old row may have been deleted past the ORM.
    arriving = [*session.new, *(row for row in session.dirty if _has_new_key(sa.inspect(row)))]
    leaving = [row for row in session.deleted if not _has_serial_key(sa.inspect(row))]
    reused = [subject for row in [*arriving, *leaving] if (subject := _reusable_key(row))]
    if reused and loops.can_mark_subjects_gone(connection := session.connection()):
        with roles.restored_afterwards(connection):
            current_runtime().restore_role(connection)
            loops.mark_subjects_gone(connection, reused)
            if LINK_ENDPOINT in current_app.extensions:
                oauth.forget(connection, reused)  # Nor may that row get its tokens.


def _reusable_key(row: object) -> tuple[str, str] | None:
    mapper = sa.orm.object_mapper(row)
    key = mapper.primary_key_from_instance(row)
    if any(part is None or isinstance(part, UUID | sa.ClauseElement) for part in key):
        return None
    return subjects.name_by_key(mapper, key)


def _has_new_key(state: InstanceState[Any]) -> bool:
    keys = (state.mapper.get_property_by_column(column).key for column in state.mapper.primary_key)
    return any(state.attrs[key].history.deleted for key in keys)


def _has_serial_key(state: InstanceState[Any]) -> bool:
    return getattr(state.mapper.base_mapper.local_table, "autoincrement_column", None) is not None
