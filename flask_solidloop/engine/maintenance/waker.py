"""Wakes the steps that wait for a limit, a provider, a consent or a key, so that none polls."""

from threading import Event

import sqlalchemy as sa
from sqlalchemy.orm import Session

from flask_solidloop.engine.oauth import waiters
from flask_solidloop.engine.runtime import Runtime
from flask_solidloop.engine.runtime.logs import logger
from flask_solidloop.engine.state import business_keys
from flask_solidloop.engine.steps.commit_semaphore import CommitSemaphore
from flask_solidloop.engine.throttling import limit_waiters, outages, raised_caps
from flask_solidloop.store.models import Outage, SharedLimit
from flask_solidloop.store.queries import limit_usage, loops, waitlists

SHORTEST_PAUSE, LONGEST_PAUSE = 0.05, 3.0


def wake_waiters(runtime: Runtime) -> float:
    """Make one pass. Returns the seconds until the next is due."""
    engine = runtime.engine.execution_options(isolation_level="READ COMMITTED")
    with Session(engine) as session:
        due_in = _wake(runtime, session)
        session.commit()  # On a rollback, psycopg drops the connection's prepared statements.
    return LONGEST_PAUSE if due_in is None else min(due_in, LONGEST_PAUSE)


def _wake(runtime: Runtime, session: Session) -> float | None:
    business_keys.wake_waiters(session)
    session.commit()
    if (due_in := waitlists.seconds_to_next_check(session)) is None:
        runtime.throttling.troubled_providers = frozenset()
        return None
    waitlists.wake_overdue(session)
    lease, now = runtime.settings.lease_seconds, loops.clock(session.connection())
    troubled = (row for row in session.scalars(sa.select(Outage)) if outages.is_troubled(row, now))
    runtime.throttling.troubled_providers = frozenset(row.key for row in troubled)
    lost = limit_usage.keys_with_lost_slots(session, lease)
    session.commit()
    for limit in waitlists.lock(session, SharedLimit, lost) if lost else ():
        limit_usage.free_lost_slots(session, limit, lease)
        limit_waiters.check(session, limit)
    session.commit()
    if due_in <= 0:
        _check_due(runtime, session)
    raised_caps.wake_for_changed_caps(runtime, session)
    return waitlists.seconds_to_next_check(session)


def _check_due(runtime: Runtime, session: Session) -> None:
    for limit in waitlists.lock_due(session, SharedLimit):
        limit_waiters.check(session, limit)
    for outage in waitlists.lock_due(session, Outage):
        outages.check(session, outage)
    session.commit()
    waiters.release_due(runtime, session)
    session.commit()


def keep_waking(runtime: Runtime, semaphore: CommitSemaphore, stopped: Event) -> None:
    """The body of a worker's thread."""
    has_news, pause = runtime.throttling.has_news, 0.0
    while not stopped.is_set():
        has_news.wait(pause)
        if stopped.wait(SHORTEST_PAUSE):
            return
        has_news.clear()
        try:
            with semaphore.slot():
                pause = wake_waiters(runtime)
        except sa.exc.SQLAlchemyError as error:
            logger.debug("Waiting steps cannot be woken: %s", error.__cause__ or error)
            pause = LONGEST_PAUSE
