"""Runs jobs on the calling thread, with no broker."""

from flask_solidloop.engine.runtime import Job
from flask_solidloop.engine.steps.executor import perform
from flask_solidloop.engine.steps.shift import Shift
from flask_solidloop.jobs.messages import job_of
from flask_solidloop.store.queries import queue


def due_jobs(shift: Shift) -> list[Job]:
    with shift.runtime.engine.connect() as connection:
        shift.runtime.require_schema(connection)
        messages = queue.due(connection, shift.queues)
    return [job_of(message["actor_name"], *message["args"]) for message in messages]


def run_due(shift: Shift) -> int:
    """Runs the jobs that are due, and those that they ring for. Returns how many."""
    done = 0
    while jobs := due_jobs(shift):
        for job in jobs:
            perform(shift, job)
        done += len(jobs)
    return done
