"""Runs an app's jobs inside a test, with no worker."""

from datetime import timedelta

from flask_solidloop.engine.maintenance import scheduler
from flask_solidloop.engine.runtime import current_runtime
from flask_solidloop.engine.steps.executor import Executor
from flask_solidloop.errors import InvalidTransition
from flask_solidloop.jobs.inline import run_due
from flask_solidloop.store.host_session import has_written
from flask_solidloop.store.queries.backdating import backdate
from flask_solidloop.testing.script import Script, raise_own_failure


def run_jobs() -> int:
    """Runs what is due in the current app until nothing is, and returns the number of jobs.

    Timeouts do not apply here. A retry, a scheduled message or a tick needs `skip_time` first.
    """
    runtime = current_runtime()
    _end_transaction("run_jobs")
    for agent, schedule in scheduler.all_schedules(runtime):
        scheduler.start_if_due(runtime, agent, schedule)
    done = run_due(Executor(runtime))
    for transport in runtime.transports.values():
        if isinstance(transport, Script):
            raise_own_failure(transport)
    return done


def skip_time(span: float | timedelta) -> None:
    """Bring retries, schedules, deferrals' timeouts and leases nearer by `span` seconds."""
    _end_transaction("skip_time")
    with current_runtime().engine.begin() as connection:
        backdate(connection, span if isinstance(span, timedelta) else timedelta(seconds=span))


def _end_transaction(caller: str) -> None:
    session = current_runtime().db.session()
    if has_written(session):
        raise InvalidTransition(
            f"The transaction has changes that no job can see. Call db.session.commit() before "
            f"{caller}()."
        )
    session.rollback()
    session.expire_all()
