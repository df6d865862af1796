"""Lets the steps that waited for a consent go on, once it is given.

The callback does so at once. Workers look again, at growing intervals, for what it could not see
or lock, or did not live to do.
"""

from datetime import timedelta
from functools import partial

from sqlalchemy.orm import Session

from flask_solidloop.engine.runtime import Runtime
from flask_solidloop.engine.runtime.logs import about_loop, logger
from flask_solidloop.engine.state.change import Change
from flask_solidloop.engine.state.commit import commit_change, never_retry
from flask_solidloop.store.queries import loops, oauth, queue, waitlists
from flask_solidloop.store.queries.loops import LoopLocked
from flask_solidloop.store.queries.queue import Job
from flask_solidloop.store.queries.rows import LoopRow

MAX_AT_ONCE = 100
SHORTEST_PAUSE, KEPT_FOR = timedelta(seconds=1), timedelta(hours=12)


def release(runtime: Runtime, consent_key: str) -> int:
    """Give up to `MAX_AT_ONCE` waiting steps a job. Returns how many were waiting."""
    with runtime.throttling.transaction() as session:
        jobs = waitlists.parked(session, waitlists.name_of_consent(consent_key), MAX_AT_ONCE)
    for job in jobs:
        edit = partial(_unpark, job)
        with about_loop(job.loop_id), runtime.fresh_session():
            try:
                commit_change(runtime, job.loop_id, edit, should_retry=never_retry, lock_wait=0)
            except LoopLocked:
                pass
            except Exception:
                logger.exception("Its account is connected, but it cannot go on yet")
    return len(jobs)


def release_due(runtime: Runtime, session: Session) -> None:
    for consent in oauth.lock_due_consents(session):
        waiting, now = release(runtime, consent.key), loops.clock(session.connection())
        age = now - (consent.given_at or now)
        if age > KEPT_FOR and not waiting:
            session.delete(consent)
        else:
            consent.check_at = now + (SHORTEST_PAUSE if waiting else max(age, SHORTEST_PAUSE))


def _unpark(job: Job, change: Change, loop: LoopRow | None) -> None:
    row = loop and change.row(job.kind, loop, job.row_id)
    if loop and row and row.job_id == job.id:
        change.schedule(row, None)
        change.to_advance.add(loop.id)
    else:
        queue.remove(change.writes, job.id)
