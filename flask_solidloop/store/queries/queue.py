"""Our statements on the table of dramatiq-postgres, which cannot enqueue in our transaction."""

from datetime import datetime
from enum import StrEnum
from typing import Any
from uuid import UUID

import sqlalchemy as sa

from flask_solidloop.store.models.base import NOW
from flask_solidloop.store.queries.compiled import Compiled


class Queue(StrEnum):
    LLM = "solidloop_llm"
    TOOL = "solidloop_tool"


table = sa.table(
    "queue",
    *map(sa.column, ["message_id", "queue_name", "state", "message", "position"]),
    sa.column("available_at", sa.DateTime(timezone=True)),
    sa.column("mtime", sa.DateTime(timezone=True)),
    schema="dramatiq",
)

IS_QUEUED = table.c.state == sa.literal_column("'queued'")

_ENQUEUE = sa.text("""
    WITH job AS (
        INSERT INTO dramatiq.queue (message_id, queue_name, state, message, available_at)
        VALUES (:id, :queue, 'queued', CAST(:message AS jsonb), :at))
    SELECT pg_notify(:channel, '')""")
_job = sa.select(table.c.message_id).where(table.c.message_id == sa.bindparam("id"))
_unlocked = _job.with_for_update(skip_locked=True).scalar_subquery()
_REMOVE = Compiled(table.delete().where(table.c.message_id == _unlocked))


def enqueue(
    connection: sa.Connection, job_id: UUID, queue: Queue, message: str, at: datetime
) -> None:
    row = {"id": job_id, "queue": queue.value, "message": message, "at": at}
    connection.execute(_ENQUEUE, row | {"channel": f"dramatiq.{queue}.enqueue"})


def remove(connection: sa.Connection, job_id: UUID) -> None:
    _REMOVE.run(connection, {"id": job_id})


def due(connection: sa.Connection, queues: frozenset[Queue]) -> list[Any]:
    """The messages of the jobs that may run now, in the order of delivery."""
    jobs = sa.select(table.c.message).where(is_due(queues))
    return list(connection.scalars(jobs.order_by(table.c.available_at, table.c.position)))


def has_backlog(connection: sa.Connection, queues: frozenset[Queue]) -> bool:
    return bool(connection.scalar(sa.select(sa.exists().where(is_due(queues)))))


def is_due(queues: frozenset[Queue]) -> sa.ColumnElement[bool]:
    served = table.c.queue_name.in_([queue.value for queue in queues])
    return IS_QUEUED & served & (table.c.available_at <= sa.select(NOW).scalar_subquery())
