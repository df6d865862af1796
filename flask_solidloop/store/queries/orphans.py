"""Finds orphaned work: expired claims, lost jobs, and loops or messages that nothing attends to.

The reaper looks without a lock, and checks each find again once it has locked the loop.
"""

from dataclasses import dataclass
from datetime import timedelta
from enum import StrEnum
from functools import cache
from typing import Any, TypeAlias

import sqlalchemy as sa

from flask_solidloop.store.models.base import NOW
from flask_solidloop.store.queries import callbacks, calls, leases, loops, messages, queue
from flask_solidloop.store.queries.queue import JobKind
from flask_solidloop.store.states import CallStatus, LoopStatus, MessageStatus

MAX_AT_ONCE = 1000


class Problem(StrEnum):
    """The values describe it. `{}` is for the kind of step."""

    EXPIRED_CLAIM = "expired {}"
    LOST_JOB = "lost job of a {}"
    STALLED_LOOP = "loop with nothing under way"
    UNNOTICED_MESSAGE = "message that its loop has not noticed"
    LEFTOVER_DRAFT = "leftover streaming message"


@dataclass(frozen=True)
class Orphan:
    """A row that needs the reaper: a step's if it has a `job_kind`, else a loop or a message."""

    problem: Problem
    job_kind: JobKind | None
    loop_id: int
    row_id: int

    @property
    def description(self) -> str:
        return self.problem.format(self.job_kind and self.job_kind.name.lower().replace("_", " "))

    def __str__(self) -> str:
        return f"loop {self.loop_id}: {self.description}"


_Search: TypeAlias = tuple[Problem, JobKind | None]


def find(connection: sa.Connection, lease: float, requeue_after: float) -> list[Orphan]:
    searches: list[_Search] = list(_searches(lease, requeue_after))
    found = connection.execute(_everything(lease, requeue_after))
    return [Orphan(*searches[int(row.search)], row.loop_id, row.row_id) for row in found]


def is_still_orphaned(
    connection: sa.Connection, orphan: Orphan, lease: float, requeue_after: float
) -> bool:
    search = _searches(lease, requeue_after)[orphan.problem, orphan.job_kind]
    this_row = search.where(search.selected_columns.row_id == orphan.row_id)
    return connection.execute(this_row).first() is not None


@cache
def _everything(lease: float, requeue_after: float) -> sa.CompoundSelect[Any]:
    searches = _searches(lease, requeue_after).values()
    return sa.union_all(*(search.limit(MAX_AT_ONCE) for search in searches))


@cache
def _searches(lease_seconds: float, requeue_seconds: float) -> dict[_Search, sa.Select[Any]]:
    lease, requeue_after = timedelta(seconds=lease_seconds), timedelta(seconds=requeue_seconds)
    loop, call, message, job = loops.table.c, calls.table.c, messages.table.c, queue.table.c

    def expired(work: sa.Table) -> sa.ColumnElement[bool]:
        return leases.has_lapsed(work.c.claim, work.c.lease_until < NOW, lease)

    def lost(work: sa.Table) -> sa.ColumnElement[bool]:
        # A job that is still queued is only late, so a backlog gets no second job. One that a
        # worker took is lost if no claim has followed within a lease.
        its_job = sa.exists().where(job.message_id == work.c.job_id)
        coming = its_job.where(queue.IS_QUEUED | (job.mtime > NOW - lease))
        now = sa.select(NOW).scalar_subquery()  # Read once, so that the index on due_at serves.
        return (work.c.due_at < now - min(lease, requeue_after)) & sa.and_(
            ~coming, its_job | (work.c.due_at < now - requeue_after)
        )

    def inline(state: StrEnum) -> sa.ColumnElement[str]:
        return sa.literal_column(f"'{state}'")  # A partial index needs a constant.

    under_way = sa.exists().where(
        call.loop_id == loop.id,
        call.finished_at.is_(None),
        call.claim.is_not(None) | ((call.status == CallStatus.PENDING) & call.due_at.is_not(None)),
    )
    busy = loop.status.in_([inline(LoopStatus.QUEUED), inline(LoopStatus.RUNNING)])
    stalled = busy & loop.claim.is_(None) & loop.due_at.is_(None) & ~under_way
    orphaned = ~sa.exists().where(loop.id == message.loop_id, loop.draft_id == message.id)
    # `message_due_at` leaves out what a failed loop had before it failed.
    unaware = sa.exists().where(
        loop.id == message.loop_id,
        loop.message_due_at.is_(None) | (loop.message_due_at > message.due_at),
        (loop.status != LoopStatus.FAILED) | (loop.finished_at < message.due_at),
        ~busy,  # A running step tells the loop of its own messages when it commits.
    )
    is_overdue = message.due_at < sa.select(NOW).scalar_subquery() - lease
    is_running = call.status == inline(CallStatus.RUNNING)
    is_streaming = message.status == inline(MessageStatus.STREAMING)
    where: dict[_Search, tuple[sa.Table, sa.ColumnElement[bool]]] = {
        (Problem.EXPIRED_CLAIM, JobKind.TURN): (loops.table, busy & expired(loops.table)),
        (Problem.EXPIRED_CLAIM, JobKind.TOOL_CALL): (
            calls.table,
            is_running & expired(calls.table),
        ),
        (Problem.EXPIRED_CLAIM, JobKind.HOOK): (callbacks.table, expired(callbacks.table)),
        (Problem.LOST_JOB, JobKind.TURN): (loops.table, lost(loops.table)),
        (Problem.LOST_JOB, JobKind.TOOL_CALL): (calls.table, lost(calls.table)),
        (Problem.LOST_JOB, JobKind.HOOK): (callbacks.table, lost(callbacks.table)),
        (Problem.STALLED_LOOP, None): (loops.table, stalled),
        (Problem.UNNOTICED_MESSAGE, None): (messages.table, is_overdue & unaware),
        (Problem.LEFTOVER_DRAFT, None): (messages.table, is_streaming & orphaned),
    }
    return {
        search: sa.select(
            sa.literal_column(str(number)).label("search"),
            table.c.get("loop_id", table.c.id).label("loop_id"),
            table.c.id.label("row_id"),
        ).where(condition)
        for number, (search, (table, condition)) in enumerate(where.items())
    }
