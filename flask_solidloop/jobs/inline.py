"""Runs jobs on the calling thread, with no broker."""

from datetime import datetime

from flask_solidloop.engine.maintenance.waker import wake_waiters
from flask_solidloop.engine.steps.executor import Executor
from flask_solidloop.jobs.encoding import job_of
from flask_solidloop.store.queries import loops, queue
from flask_solidloop.store.queries.queue import Job


def due_jobs(executor: Executor, as_of: datetime | None = None) -> list[Job]:
    with executor.runtime.engine.connect() as connection:
        executor.runtime.require_schema(connection)
        messages = queue.due(connection, executor.queues, as_of or loops.clock(connection))
    return [job_of(message["actor_name"], *message["args"]) for message in messages]


def run_due(executor: Executor) -> int:
    """Runs the jobs that are due, and those that they enqueue. Returns how many.

    A delay that ends meanwhile is left for the next call, so a slow machine runs the same jobs.
    """
    with executor.runtime.engine.connect() as connection:
        began, done = loops.clock(connection), 0
    while jobs := due_jobs(executor, began) or _woken_jobs(executor, began):
        for job in jobs:
            executor.perform(job)
        done += len(jobs)
    return done


def _woken_jobs(executor: Executor, as_of: datetime) -> list[Job]:
    while wake_waiters(executor.runtime) <= 0:
        pass
    return due_jobs(executor, as_of)
