"""Steps that wait for a limit, a provider, a consent or a business key.

Their jobs are parked in the queue's table, in lanes under a name that no consumer reads. Waking
one moves it to its own lane, and locks no loop.
"""

from typing import TypeVar

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert
from sqlalchemy.orm import Session

from flask_solidloop.store.models import OAuthConsent, Outage, SharedLimit
from flask_solidloop.store.models.base import NOW
from flask_solidloop.store.queries import lanes, queue
from flask_solidloop.store.states import WaitingFor

Row = TypeVar("Row", SharedLimit, Outage)

_WAKING = f"""
    queue_name = (message ->> 'queue_name') || {lanes.OWN_LANE}, available_at = now()"""
_IS_LIVE = """EXISTS (SELECT FROM solid_loop.loops WHERE id = (message #>> '{args,1}')::bigint
    AND status IN ('queued', 'running', 'waiting'))"""
_WAKE_NEXT = lanes.updating_next(_WAKING, f"{_IS_LIVE}, {lanes.NOTIFY}")
_WAKE_THESE = f"""
    UPDATE dramatiq.queue SET {_WAKING} WHERE message_id = ANY (ARRAY(
        SELECT message_id FROM dramatiq.queue WHERE state = 'queued' AND <which>))
    RETURNING {lanes.NOTIFY}"""
_COUNT_WAITERS = """
    SELECT work.waits_on, count(DISTINCT loops.id) AS waiting FROM solid_loop.loops JOIN (
        SELECT id AS loop_id, waits_on, due_at FROM solid_loop.loops
        UNION ALL SELECT loop_id, waits_on, due_at FROM solid_loop.tool_calls
    ) AS work ON loop_id = loops.id
    WHERE work.due_at IS NOT NULL AND work.waits_on IS NOT NULL
      AND status IN ('queued', 'running', 'waiting') GROUP BY 1"""
_WAKE_OVERDUE = _WAKE_THESE.replace(
    "<which>",
    f"""available_at <= now()
        AND queue_name BETWEEN '{queue.PARKED}{"0" * 20}' AND '{queue.PARKED}{"9" * 20}'
        LIMIT 1000 FOR UPDATE SKIP LOCKED""",
)
_WAKE_ALL = _WAKE_THESE.replace(
    "<which>", "queue_name BETWEEN %(first)s AND %(last)s FOR UPDATE SKIP LOCKED"
)
_FIRST_CHECKS = [
    sa.select(sa.func.min(model.check_at)).scalar_subquery()
    for model in (SharedLimit, Outage, OAuthConsent)
]
_TO_NEXT_CHECK = sa.select(sa.func.least(*_FIRST_CHECKS) - NOW)
# A worker that is frozen with such a row locked would hold up the whole fleet.
_LIMIT_IDLE_TIME = sa.func.set_config("idle_in_transaction_session_timeout", "5s", True)


def name_of(row: SharedLimit | Outage) -> str:
    """What a waiting step has in `waits_on`."""
    return f"{WaitingFor.PROVIDER if isinstance(row, Outage) else WaitingFor.LIMIT} {row.key}"


def name_of_consent(key: str) -> str:
    return f"{WaitingFor.AUTHORIZATION} {key}"


def lock(session: Session, model: type[Row], keys: list[str]) -> list[Row]:
    """Lock the rows with these keys, in one order for all callers. Missing ones are created."""
    rows = insert(model).values([{"key": key} for key in sorted(keys)])
    locking = rows.on_conflict_do_update(index_elements=["key"], set_={"cursors": model.cursors})
    return list(session.scalars(locking.returning(model, _LIMIT_IDLE_TIME)))


def lock_due(session: Session, model: type[Row]) -> list[Row]:
    """Lock some rows whose `check_at` has come, and that nobody else has locked."""
    due = sa.select(model, _LIMIT_IDLE_TIME).where(model.check_at <= sa.func.now())
    return list(session.scalars(due.limit(10).with_for_update(skip_locked=True)))


def seconds_to_next_check(session: Session) -> float | None:
    span = session.scalar(_TO_NEXT_CHECK)
    return None if span is None else float(span.total_seconds())


def wake(session: Session, row: SharedLimit | Outage, count: int) -> int:
    """Wake up to `count` steps, by priority and with tenants in turn.

    Returns how many will ask again: the others' loops have been paused or deleted.
    """
    rotation = lanes.Rotation(queue.parked_name(name_of(row)), row.cursors)
    are_live = rotation.advance(session.connection().exec_driver_sql, _WAKE_NEXT, count)
    row.cursors = rotation.cursors
    return sum(are_live)


def wake_all(session: Session, waitlist: str) -> bool:
    """Returns false if some step stays parked, since another transaction has locked its job."""
    name = queue.parked_name(waitlist)
    bounds = {"first": name + lanes.FIRST, "last": name + lanes.LAST}
    session.connection().exec_driver_sql(_WAKE_ALL, bounds)
    return not parked(session, waitlist, 1)


def wake_overdue(session: Session) -> None:
    """Wake the steps that have waited as long as they asked to."""
    session.connection().exec_driver_sql(_WAKE_OVERDUE)


def has_waiters(session: Session, row: SharedLimit | Outage) -> bool:
    return bool(parked(session, name_of(row), 1))


def parked(session: Session, waitlist: str, count: int) -> list[queue.Job]:
    name, job = queue.parked_name(waitlist), queue.table.c
    is_parked = queue.IS_QUEUED & job.queue_name.between(name + lanes.FIRST, name + lanes.LAST)
    found = session.execute(sa.select(job.message_id, job.message).where(is_parked).limit(count))
    return [
        queue.Job(job_id, queue.JobKind(message["actor_name"]), *message["args"][1:])
        for job_id, message in found
    ]


def count_waiters(session: Session) -> dict[str, int]:
    """The live loops that wait, by `name_of`. The queue would count paused ones' jobs too."""
    counts = session.connection().exec_driver_sql(_COUNT_WAITERS)
    return {row.waits_on: row.waiting for row in counts}
