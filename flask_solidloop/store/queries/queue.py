"""Jobs, and our statements on the table of dramatiq-postgres, which has no way to enqueue a job
in our transaction.
"""

from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from typing import Any
from uuid import UUID

import sqlalchemy as sa

from flask_solidloop.store.models.base import JSONB, NOW
from flask_solidloop.store.queries import lanes
from flask_solidloop.store.queries.batch import Batch


class Queue(StrEnum):
    LLM = "solidloop_llm"
    TOOL = "solidloop_tool"


NO_ROW = 0
"""The `row_id` of a job that only makes its loop look for new messages."""


class JobKind(StrEnum):
    """The kind of row that a job is for. The value is the name of its Dramatiq actor."""

    TURN = "solidloop_turn"
    TOOL_CALL = "solidloop_tool_call"
    HOOK = "solidloop_hook"

    @property
    def queue(self) -> Queue:
        return Queue.LLM if self is JobKind.TURN else Queue.TOOL


@dataclass(frozen=True, slots=True)
class Job:
    """It carries only ids, and counts only while its row's `job_id` names it."""

    id: UUID
    kind: JobKind
    loop_id: int
    row_id: int


@dataclass(frozen=True, slots=True)
class Placement:
    """When a job may run, and where it is kept until then."""

    at: datetime
    lane: lanes.Lane
    is_due: bool
    waitlist: str | None = None

    def queue_name(self, queue: Queue) -> str:
        if self.waitlist:
            return parked_name(self.waitlist) + self.lane
        return queue + self.lane if self.is_due else queue.value


PARKED = "solidloop_waiting_1"


def parked_name(waitlist: str) -> str:
    return PARKED + lanes.digits_of(waitlist)


table = sa.table(
    "queue",
    *map(sa.column, ["message_id", "queue_name", "state", "message", "position"]),
    sa.column("available_at", sa.DateTime(timezone=True)),
    sa.column("mtime", sa.DateTime(timezone=True)),
    schema="dramatiq",
)

IS_QUEUED = table.c.state == sa.literal_column("'queued'")

_FAMILY_JOBS = """
    WITH RECURSIVE family AS (
        SELECT coalesce(ancestors[1], id) AS id FROM solid_loop.loops WHERE id = :loop
        UNION ALL SELECT child.id FROM solid_loop.loops child JOIN family ON parent_id = family.id)
    SELECT job_id, kind, loop_id, work.id FROM family JOIN (
        SELECT 'TURN' AS kind, id AS loop_id, id, job_id, due_at FROM solid_loop.loops
        UNION ALL SELECT 'TOOL_CALL', loop_id, id, job_id, due_at FROM solid_loop.tool_calls
        UNION ALL SELECT 'HOOK', loop_id, id, job_id, due_at FROM solid_loop.callbacks
    ) AS work ON loop_id = family.id
    WHERE due_at <= clock_timestamp() ORDER BY due_at, work.id"""
_POSTPONE = sa.text(f"""
    UPDATE dramatiq.queue SET state = 'queued', worker_id = NULL, mtime = clock_timestamp(),
        queue_name = message ->> 'queue_name',
        available_at = clock_timestamp() + make_interval(secs => :seconds)
    WHERE message_id IN (
        SELECT message_id FROM dramatiq.queue
        WHERE message_id = ANY (ARRAY(SELECT job_id FROM ({_FAMILY_JOBS}) due) || :job)
          AND (state = 'queued' OR message_id = :job)
        FOR UPDATE SKIP LOCKED)""")
_REQUEUE = sa.text(f"""
    UPDATE dramatiq.queue SET state = 'queued', worker_id = NULL, mtime = clock_timestamp()
    WHERE message_id IN (SELECT message_id FROM dramatiq.queue
                         WHERE state = 'consumed' AND worker_id = :worker FOR UPDATE SKIP LOCKED)
    RETURNING {lanes.NOTIFY}""")


def enqueue(batch: Batch, job: Job, message: str, placement: Placement) -> None:
    """Add a job, and wake the workers. Its `row_id` is appended to the `args` of `message`.

    That is done in SQL, since the row may be inserted by the same batch.
    """
    name = placement.queue_name(job.kind.queue)
    row = {"message_id": job.id, "queue_name": name, "available_at": placement.at}
    batch.add(_insert_job, table, row | {"message": message, "row_id": job.row_id})


def remove(batch: Batch, job_id: UUID) -> None:
    """Delete a job, unless a consumer is taking it just now. It is stale then, and does nothing."""
    batch.add(_delete_job, table, {"message_id": job_id})


def _insert_job(jobs: sa.TableClause, values: dict[str, Any]) -> sa.Insert:
    row_id = sa.func.to_jsonb(sa.cast(values.pop("row_id"), sa.BigInteger))
    given = sa.cast(sa.cast(values.pop("message"), sa.Text), JSONB)
    message = sa.func.jsonb_insert(given, sa.literal_column("'{args,-1}'"), row_id, sa.true())
    notify = sa.literal_column(lanes.NOTIFY, sa.Text)
    row = values | {"message": message, "state": sa.literal_column("'queued'")}
    return jobs.insert().values(row).returning(notify.label("notified"))


def _delete_job(jobs: sa.TableClause, values: dict[str, Any]) -> sa.UpdateBase:
    job = sa.select(jobs.c.message_id).filter_by(**values).with_for_update(skip_locked=True)
    unlocked = job.correlate(None).scalar_subquery()
    return jobs.delete().where(jobs.c.message_id == unlocked).returning(jobs.c.message_id)


def postpone_family(connection: sa.Connection, job: Job, seconds: float) -> None:
    """Put a job back for later, with the other due jobs of its loop's family."""
    connection.execute(_POSTPONE, {"job": job.id, "loop": job.loop_id, "seconds": seconds})


def requeue_taken(connection: sa.Connection, worker_id: UUID) -> None:
    """Put back the jobs that a worker has taken from the queue, and not turned into claims."""
    connection.execute(_REQUEUE, {"worker": worker_id})


def due_in_family(connection: sa.Connection, loop_id: int) -> list[Job]:
    """The jobs of a loop's family that may run now."""
    found = connection.execute(sa.text(_FAMILY_JOBS), {"loop": loop_id})
    return [Job(job_id, JobKind[kind], *ids) for job_id, kind, *ids in found]


def due(connection: sa.Connection, queues: frozenset[Queue], as_of: datetime) -> list[Any]:
    """The messages of the jobs that have no delay, or were due at `as_of`, the oldest first."""
    has_no_delay = table.c.queue_name.not_in([each.value for each in queues])
    jobs = sa.select(table.c.message)
    jobs = jobs.where(is_due(queues), has_no_delay | (table.c.available_at <= as_of))
    return list(connection.scalars(jobs.order_by(table.c.available_at, table.c.position)))


def is_due(queues: frozenset[Queue]) -> sa.ColumnElement[bool]:
    served = sa.or_(*(table.c.queue_name.between(each.value, each + lanes.LAST) for each in queues))
    return IS_QUEUED & served & (table.c.available_at <= sa.select(NOW).scalar_subquery())
