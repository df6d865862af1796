"""Legacy clients' calls that wait for an answer: see `web/mcp_streamed_questions.py`."""

from datetime import timedelta
from typing import Any
from uuid import UUID

import sqlalchemy as sa

from flask_solidloop.store.models import InboundCall
from flask_solidloop.store.models.base import NOW, interval, table_of

table = table_of(InboundCall)


def add(connection: sa.Connection, call_id: UUID, request_id: str, **columns: Any) -> None:
    """It also deletes the rows that dead processes have left."""
    left = sa.select(table.c.id).where(table.c.expires_at < NOW - timedelta(minutes=1))
    connection.execute(table.delete().where(table.c.id.in_(left.with_for_update(skip_locked=True))))
    connection.execute(table.insert().values(id=call_id, request_id=request_id, **columns))


def await_answer(connection: sa.Connection, call_id: UUID, seconds: float, **columns: Any) -> None:
    waiting = table.update().values(expires_at=_after(seconds), **columns)
    connection.execute(waiting.filter_by(id=call_id))


def take(connection: sa.Connection, session_id: int, asked: str, seconds: float) -> Any:
    """The call that has asked this. Only one answer gets it, and has `seconds` to run it."""
    waiting = table.update().filter_by(session_id=session_id, asked=asked)
    taking = waiting.where(table.c.expires_at > NOW).values(asked=None, expires_at=_after(seconds))
    return connection.execute(taking.returning(*table.c["id", "message", "round"])).first()


def post(connection: sa.Connection, call_id: UUID, message: str) -> None:
    outbox = sa.func.array_append(table.c.outbox, sa.cast(message, sa.Text))
    connection.execute(table.update().filter_by(id=call_id).values(outbox=outbox))


def read(connection: sa.Connection, call_id: UUID, sent: int) -> Any:
    """With the messages after the first `sent`."""
    new = table.c.outbox[sent + 1 : sa.func.cardinality(table.c.outbox)].label("outbox")
    found = sa.select(new, table.c.asked, (table.c.expires_at <= NOW).label("has_expired"))
    return connection.execute(found.where(table.c.id == call_id)).first()


def delete(connection: sa.Connection, **columns: Any) -> None:
    connection.execute(table.delete().filter_by(**columns))


def _after(seconds: float) -> sa.ColumnElement[Any]:
    return NOW + interval(timedelta(seconds=seconds))
