"""Checks that the agents' schedules start their loops on time."""

from collections.abc import Iterator
from datetime import UTC, datetime

from flask_solidloop.cli.checks.finding import Finding, fault, ok, timed_connection, warning
from flask_solidloop.engine.maintenance import scheduler
from flask_solidloop.engine.runtime import Runtime

_START_A_WORKER = "Start `flask solidloop worker` with this code. If one runs, read its log."


def schedules(runtime: Runtime) -> Iterator[Finding]:
    with timed_connection(runtime) as connection:
        reports = scheduler.reports(runtime, connection)
    for each in reports:
        name = f"The schedule {each.schedule.name!r} of {each.agent}"
        last = f"last ran at {_written(each.last_at)}" if each.last_at else "has not run yet"
        last += f" (loop {each.last_loop_id}, {each.last_status})" if each.last_loop_id else ""
        if each.next_at is None:
            yield warning(f"{name} has not been seen by any worker.", _START_A_WORKER)
        elif each.is_overdue:
            yield fault(f"{name} was due at {_written(each.next_at)}. It {last}.", _START_A_WORKER)
        else:
            yield ok(f"{name} {last}, and runs next at {_written(each.next_at)}.")
    if not reports:
        yield ok("No agent has a schedule.")


def _written(at: datetime) -> str:
    return f"{at.astimezone(UTC):%Y-%m-%d %H:%M} UTC"
