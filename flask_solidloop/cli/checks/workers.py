"""Checks that workers and the reaper are running, and keep up with the queues."""

from collections.abc import Iterator

from flask_solidloop.cli.checks.finding import (
    Finding,
    counted,
    fault,
    ok,
    timed_connection,
    warning,
)
from flask_solidloop.engine.runtime import Runtime
from flask_solidloop.store.queries import health
from flask_solidloop.store.queries.queue import Queue

SLOW_SECONDS = 60
STUCK_SECONDS = 600
COMMAND_REAP_SECONDS = 300
"""How often the reaper is expected when it is left to the command."""


def workers(runtime: Runtime) -> Iterator[Finding]:
    with timed_connection(runtime) as connection:
        live = health.workers(connection)
    unserved = [queue for queue in Queue if not any(queue in each.queues for each in live)]
    if not live:
        yield fault("No worker is running.", "Start `flask solidloop worker`.")
    elif unserved:
        name = unserved[0].name.lower()
        yield fault(
            f"No worker serves the queue {name}.",
            f"Start `flask solidloop worker --queues {name}`.",
        )
    else:
        threads = sum(each.threads for each in live)
        yield ok(f"{counted(len(live), 'worker')}, with {counted(threads, 'thread')}.")


def reaper(runtime: Runtime) -> Iterator[Finding]:
    with timed_connection(runtime) as connection:
        age, live = health.seconds_since_reap(connection), health.workers(connection)
    interval, lease = runtime.settings.reap_interval, runtime.settings.lease_seconds
    # A worker that has lost the database waits a lease before it reaps again.
    allowed = 3 * (interval + lease) if interval else COMMAND_REAP_SECONDS
    when = "It has never run." if age is None else f"It last ran {age:,.0f} s ago."
    if age is not None and age <= allowed:
        yield ok(when)
    elif not interval:
        yield fault(
            when, "Run `flask solidloop reap` every minute, or unset SOLIDLOOP_REAP_INTERVAL."
        )
    elif not live:
        yield fault(when, "Start `flask solidloop worker`, which runs it.")
    elif all(each.age <= allowed for each in live):
        yield ok(f"{when} The workers have only just started.")
    else:
        yield fault(when, "Look for its warnings in the workers' log, and at their settings.")


def backlog(runtime: Runtime) -> Iterator[Finding]:
    with timed_connection(runtime) as connection:
        queues = {queue.name.lower(): health.backlog(connection, queue) for queue in Queue}
    for name, (count, wait) in queues.items():
        found = f"{name}: {counted(count, 'job')} due"
        found += f", the oldest for {wait:,.0f} s." if count else "."
        if wait < SLOW_SECONDS:
            yield ok(found)
        else:
            report = warning if wait < STUCK_SECONDS else fault
            yield report(found, f"Add workers for the queue {name}, or raise their --threads.")


def locks(runtime: Runtime) -> Iterator[Finding]:
    with timed_connection(runtime) as connection:
        lockers = health.long_loop_lockers(connection, runtime.settings.lease_seconds)
    for each in lockers:
        client = f"{each.application_name or 'a client'} at {each.client_addr or 'a local socket'}"
        yield (warning if each.age < STUCK_SECONDS else fault)(
            f"The transaction of process {each.pid} ({client}, {each.state}) has been open for "
            f"{each.age:,.0f} s. The loops that it has changed wait for it.",
            f"Commit soon after a change to a loop. pg_terminate_backend({each.pid}) ends it.",
        )
    if not lockers:
        yield ok("No long transaction holds a loop.")
