"""Which call has each business key. Nothing here waits for a key that another has locked."""

from typing import Any
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from flask_solidloop.content import Content
from flask_solidloop.store.models import BusinessKey, attachments
from flask_solidloop.store.models.base import table_of
from flask_solidloop.store.queries import calls, messages

table = table_of(BusinessKey)


def lock(connection: sa.Connection, key: UUID) -> Any:
    """The key's row, which is added if need be. `None` if another transaction has it."""
    row = sa.select(table).filter_by(key=key)
    if connection.execute(row).first() is None:
        added = insert(table).values(key=key).on_conflict_do_nothing()
        return connection.execute(added.returning(table)).first()
    return connection.execute(row.with_for_update(skip_locked=True)).first()


def update(connection: sa.Connection, key: UUID, **values: Any) -> None:
    connection.execute(table.update().filter_by(key=key).values(values))


def update_own(connection: sa.Connection, call_id: int, values: dict[str, Any]) -> None:
    """Change the key that this call has."""
    connection.execute(table.update().filter_by(call_id=call_id).values(values))


def take_awaited(connection: sa.Connection) -> list[UUID]:
    """The keys whose waiting calls can go on now. The caller wakes those, in this transaction."""
    call = calls.table.c
    is_under_way = sa.exists().where(call.id == table.c.call_id, call.finished_at.is_(None))
    free = sa.select(table.c.key).where(table.c.has_waiters, ~is_under_way)
    if keys := list(connection.scalars(free.limit(100).with_for_update(skip_locked=True))):
        connection.execute(table.update().where(table.c.key.in_(keys)).values(has_waiters=False))
    return keys


def result_of(connection: sa.Connection, loop_id: int, position: int) -> Content:
    """What the model was told of the call at that position."""
    stored = sa.select(*messages.table.c["text", "parts"])
    row = connection.execute(stored.filter_by(loop_id=loop_id, position=position)).first()
    text, parts = row or ("", None)
    return attachments.load(connection, loop_id, parts) if parts else str(text)
