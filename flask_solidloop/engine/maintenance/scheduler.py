"""Starts one loop for each tick of the agents' schedules. Every worker tries, and one gets it."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from threading import Event

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert
from sqlalchemy.orm import Session

from flask_solidloop.agent import AnyAgent, schedules_of
from flask_solidloop.engine.runtime import Runtime
from flask_solidloop.engine.runtime.logs import logger
from flask_solidloop.schedule import Schedule
from flask_solidloop.store.models import Loop, ScheduleState
from flask_solidloop.store.queries.loops import clock
from flask_solidloop.store.states import LoopStatus

SHORTEST_PAUSE, LONGEST_PAUSE = 0.2, 30.0
OVERDUE_AFTER = timedelta(minutes=2)


@dataclass(frozen=True, slots=True)
class ScheduleReport:
    agent: str
    schedule: Schedule
    next_at: datetime | None = None
    """`None` until a worker has seen the schedule."""
    is_overdue: bool = False
    last_at: datetime | None = None
    last_loop_id: int | None = None
    """With `last_status`, `None` once that loop is deleted."""
    last_status: LoopStatus | None = None


def all_schedules(runtime: Runtime) -> list[tuple[type[AnyAgent], Schedule]]:
    return [(agent, each) for agent in runtime.agents.values() for each in schedules_of(agent)]


def reports(runtime: Runtime, connection: sa.Connection) -> list[ScheduleReport]:
    """Where each of the app's schedules stands, for the admin and the doctor."""
    state = ScheduleState
    is_overdue = state.next_at < clock(connection) - OVERDUE_AFTER
    rows = sa.select(state.agent, state.name, state.next_at, is_overdue, state.last_at)
    rows = rows.add_columns(Loop.id, Loop.status).outerjoin(Loop, Loop.id == state.last_loop_id)
    stored = {(agent, name): rest for agent, name, *rest in connection.execute(rows)}
    return [
        ScheduleReport(agent.name, each, *stored.get((agent.name, each.name), ()))
        for agent, each in all_schedules(runtime)
    ]


def keep_scheduling(runtime: Runtime, stopped: Event) -> None:
    """The body of a worker's thread."""
    pause = 0.0
    while not stopped.wait(pause):
        pause = LONGEST_PAUSE
        for agent, schedule in all_schedules(runtime):
            try:
                pause = min(pause, max(start_if_due(runtime, agent, schedule), SHORTEST_PAUSE))
            except Exception:
                logger.exception("The schedule %r of %s has to wait", schedule.name, agent.name)


def start_if_due(runtime: Runtime, agent: type[AnyAgent], schedule: Schedule) -> float:
    """Start one loop, however many ticks have passed. Returns the seconds until the next."""
    with runtime.fresh_session() as session:
        now = clock(session.connection())
        if (state := _lock(session, agent.name, schedule, now)) is None:
            return 0
        is_due = state.next_at <= now
        if is_due:
            loop_id = agent.start(schedule.content, title=schedule.name).id
            state.last_at, state.last_loop_id = now, loop_id
        if is_due or state.timing != schedule.timing:
            state.timing, state.next_at = schedule.timing, schedule.tick_after(now)
        seconds = (state.next_at - now).total_seconds()
        session.commit()
        return seconds


def _lock(session: Session, agent: str, schedule: Schedule, now: datetime) -> ScheduleState | None:
    """`None` if another worker has it. A new schedule begins with its next tick."""
    identity = {"agent": agent, "name": schedule.name}
    row = sa.select(ScheduleState).filter_by(**identity)
    if not session.scalar(sa.select(row.exists())):
        first = {"timing": schedule.timing, "next_at": schedule.tick_after(now)}
        session.execute(insert(ScheduleState).values(**identity, **first).on_conflict_do_nothing())
    return session.scalar(row.with_for_update(skip_locked=True))
