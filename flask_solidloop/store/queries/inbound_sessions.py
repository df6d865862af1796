"""The sessions of outside MCP clients."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql

from flask_solidloop.store.models import McpInboundSession
from flask_solidloop.store.models.base import NOW, table_of

table = table_of(McpInboundSession)

# How exact `last_used_at` is. A write for every request would queue a client's parallel calls.
_IDLE = timedelta(seconds=5)

_FIND = sa.select(
    table.c.id, table.c.protocol_version, table.c.last_used_at < NOW - _IDLE, table.c.capabilities
).where(table.c.digest == sa.bindparam("digest"), table.c.ended_at.is_(None))


@dataclass(frozen=True, slots=True)
class LiveSession:
    id: int
    protocol_version: str
    was_idle: bool = False
    capabilities: dict[str, Any] | None = None


def open_session(
    connection: sa.Connection, digest: str, protocol_version: str, **columns: Any
) -> LiveSession:
    """An id that `on_initialize` gives out again reopens the session that had it."""
    values = {"protocol_version": protocol_version, **columns}
    statement = (
        postgresql.insert(table)
        .values(digest=digest, **values)
        .on_conflict_do_update(
            index_elements=[table.c.digest], set_={**values, "last_used_at": NOW, "ended_at": None}
        )
        .returning(table.c.id)
    )
    return LiveSession(connection.execute(statement).scalar_one(), protocol_version)


def find_session(connection: sa.Connection, digest: str) -> LiveSession | None:
    row = connection.execute(_FIND, {"digest": digest}).one_or_none()
    return LiveSession(*row) if row else None


def touch_session(connection: sa.Connection, session_id: int) -> None:
    connection.execute(table.update().where(table.c.id == session_id).values(last_used_at=NOW))


def end_session(connection: sa.Connection, session_id: int) -> None:
    ending = table.update().where(table.c.id == session_id)
    connection.execute(ending.values(last_used_at=NOW, ended_at=NOW))
