"""Checks of the database: its server, our tables, a pooler, LISTEN and the pool's size."""

from collections.abc import Iterator
from math import inf

import sqlalchemy as sa

from flask_solidloop.cli.checks.finding import (
    Finding,
    counted,
    fault,
    ok,
    side_connection,
    timed_connection,
    warning,
)
from flask_solidloop.engine.runtime import Runtime
from flask_solidloop.store import migrations
from flask_solidloop.store.queries import health
from flask_solidloop.store.queries.queue import Queue

LISTEN_SECONDS = 2.0
CONNECTIONS_OUTSIDE_POOL = 4
"""A worker's own connections: for leases, for live text and limits, for LISTEN, and for jobs."""

_DIRECT = "SOLIDLOOP_DIRECT_DATABASE_URI"


def database(runtime: Runtime) -> Iterator[Finding]:
    with timed_connection(runtime) as connection:
        server = health.server(connection)
    if server.version < health.OLDEST_VERSION:
        yield fault(
            f"This is PostgreSQL {server.version}.", f"Use {health.OLDEST_VERSION} or later."
        )
    elif server.is_read_only:
        yield fault(
            f"The database {server.name} is read-only.",
            "Point SQLALCHEMY_DATABASE_URI at the primary, with a role that may write.",
        )
    elif server.encoding != "UTF8":
        yield fault(
            f"The database {server.name} is in {server.encoding}, and models write any character.",
            "Move to a database that was created with ENCODING 'UTF8'.",
        )
    else:
        yield ok(f"PostgreSQL {server.version}, database {server.name}.")


def schema(runtime: Runtime) -> Iterator[Finding]:
    with timed_connection(runtime) as connection:
        current, needed = migrations.current_revision(connection), migrations.head()
        has_queue = health.has_queue(connection)
        invalid = migrations.abandoned_indexes(connection)
    if current is None or current < needed:
        found = f"are at revision {current}, not {needed}" if current else "are missing"
        yield fault(f"The tables {found}.", "Run `flask solidloop upgrade`.")
    elif not has_queue:
        yield fault(
            "The table dramatiq.queue is missing.",
            "Restore the schema `dramatiq` too. It may be empty: lost jobs are enqueued again.",
        )
    elif invalid:
        yield warning(
            f"An index build was cut off: {', '.join(invalid)}.",
            "Run the upgrade that was building it again, or REINDEX INDEX CONCURRENTLY.",
        )
    else:
        newer = f", which is newer than this code's {needed}" * (current > needed)
        yield ok(f"The tables are at revision {current}{newer}.")


def pooler(runtime: Runtime) -> Iterator[Finding]:
    with side_connection(runtime) as ours, side_connection(runtime) as other:
        if not health.is_behind_a_pooler(ours):
            yield ok("There is none between the app and PostgreSQL.")
        elif not health.prepares_statements(ours):
            yield ok("The app is behind one, and prepares no statements.")
        elif health.keeps_statements_apart(ours, other):
            yield ok("The app is behind one that keeps prepared statements apart.")
        else:
            yield fault(
                "The app is behind one that mixes up psycopg's prepared statements.",
                'Put "connect_args": {"prepare_threshold": None} in SQLALCHEMY_ENGINE_OPTIONS, '
                "or set max_prepared_statements in PgBouncer 1.21 or later.",
            )


def listen(runtime: Runtime) -> Iterator[Finding]:
    has_direct = runtime.settings.direct_database_uri is not None
    fix = f"Set {_DIRECT} to the app's own database, at an address that bypasses the pooler."
    with side_connection(runtime) as speaker:
        try:
            with side_connection(runtime, direct=True) as listener:
                is_heard = health.is_heard(listener, speaker, LISTEN_SECONDS)
        except sa.exc.OperationalError as error:
            if not has_direct:
                raise
            yield fault(f"{_DIRECT} does not connect: {str(error.orig).splitlines()[0]}", fix)
            return
    if is_heard:
        yield ok("A notice arrives.")
    elif has_direct:  # Workers take their jobs there, so another database would stop them all.
        yield fault(f"A notice from the app does not arrive at {_DIRECT}.", fix)
    else:
        yield warning("No notice arrives, so workers and viewers poll.", fix)


def pool(runtime: Runtime) -> Iterator[Finding]:
    """Check the pool's size, assuming that workers have the same settings as this process."""
    with timed_connection(runtime) as connection:
        server, workers = health.server(connection), health.workers(connection)
        is_pooled = health.is_behind_a_pooler(connection)
    size = _most_connections(runtime.engine.pool)
    threads = max((each.threads for each in workers if Queue.TOOL in each.queues), default=0)
    wanted = sum(min(size, each.threads) + CONNECTIONS_OUTSIDE_POOL for each in workers)
    in_use = f"{server.in_use} of the server's {server.slots} connections are in use"
    relief = "Raise max_connections, lower pool_size and max_overflow, or put PgBouncer in front."
    if threads > 2 * size:
        yield warning(
            f"A worker runs tools on {threads} threads, which share {size} connections. A tool "
            "that uses db.session holds one until it returns.",
            f"In SQLALCHEMY_ENGINE_OPTIONS, raise pool_size plus max_overflow towards {threads}.",
        )
    elif server.in_use >= 0.9 * server.slots:
        yield warning(f"{in_use}.", relief)
    elif wanted > server.slots and not is_pooled:
        busy = counted(len(workers), "busy worker")
        yield warning(
            f"{busy} can open {wanted} connections, and the server has {server.slots}.", relief
        )
    else:
        yield ok(f"{'No limit' if size == inf else f'Up to {size}'} for a process, and {in_use}.")


def _most_connections(pool: sa.Pool) -> float:
    if isinstance(pool, sa.QueuePool) and pool._max_overflow >= 0:  # It has no public name.
        return pool.size() + pool._max_overflow
    return inf
