"""What the doctor and the gauges ask of the database."""

from collections.abc import Collection, Sequence
from datetime import timedelta
from typing import Any
from uuid import uuid4

import psycopg
import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import aggregate_order_by

from flask_solidloop.store.models import Loop, Message, last_reap, live_text
from flask_solidloop.store.models.base import NOW, table_of
from flask_solidloop.store.queries import leases, loops, queue
from flask_solidloop.store.states import LoopStatus
from flask_solidloop.store.transactions import driver_of

OLDEST_VERSION = 15
SLOW_TURN = timedelta(minutes=1)

_SERVER = """
    SELECT current_setting('server_version_num')::int / 10000 AS version,
           current_database() AS name,
           current_setting('server_encoding') AS encoding,
           current_setting('transaction_read_only')::bool AS is_read_only,
           current_setting('max_connections')::int
               - current_setting('superuser_reserved_connections')::int AS slots,
           (SELECT sum(numbackends) FROM pg_stat_database) AS in_use"""
_LOOP_LOCKERS = sa.text("""
    SELECT pid, application_name, client_addr, state,
           extract(epoch FROM clock_timestamp() - xact_start) AS age
    FROM pg_stat_activity
    WHERE datname = current_database() AND backend_xid IS NOT NULL
      AND wait_event_type IS DISTINCT FROM 'Lock'
      AND xact_start < clock_timestamp() - make_interval(secs => :seconds)
      AND pid IN (SELECT pid FROM pg_locks WHERE relation = 'solid_loop.loops'::regclass
                  AND mode = 'RowExclusiveLock')
    ORDER BY xact_start LIMIT 10""")


def server(connection: sa.Connection) -> Any:
    return connection.exec_driver_sql(_SERVER).one()


def has_queue(connection: sa.Connection) -> bool:
    return sa.inspect(connection).has_table(queue.table.name, queue.table.schema)


def is_behind_a_pooler(connection: sa.Connection) -> bool:
    """A pooler greets its clients with a process id of its own making."""
    pid: int = connection.execute(sa.func.pg_backend_pid()).scalar_one()
    return pid != driver_of(connection).info.backend_pid


def prepares_statements(connection: sa.Connection) -> bool:
    return driver_of(connection).prepare_threshold is not None


def keeps_statements_apart(ours: sa.Connection, other: sa.Connection) -> bool:
    """Whether a prepared statement stays with its client, and only with it. Both autocommit."""
    name, line = f"solidloop_{uuid4().hex}", driver_of(ours).pgconn
    line.prepare(name.encode(), b"SELECT")
    has_stayed = line.exec_prepared(name.encode(), None).status == psycopg.pq.ExecStatus.TUPLES_OK
    with driver_of(other).transaction():
        seen = f"SELECT count(*) FROM pg_prepared_statements WHERE name = '{name}'"
        if has_strayed := other.exec_driver_sql(seen).scalar():
            other.exec_driver_sql(f"DEALLOCATE {name}")
    return has_stayed and not has_strayed


def is_heard(listener: sa.Connection, speaker: sa.Connection, seconds: float) -> bool:
    """Whether a NOTIFY on one connection reaches a LISTEN on the other. Both autocommit."""
    channel = f"solidloop_{uuid4().hex}"
    listener.exec_driver_sql(f"LISTEN {channel}")
    speaker.exec_driver_sql(f"NOTIFY {channel}")
    notices = list(driver_of(listener).notifies(timeout=seconds, stop_after=1))
    listener.exec_driver_sql(f"UNLISTEN {channel}")
    return bool(notices)


def workers(connection: sa.Connection) -> Sequence[Any]:
    """The live ones that take jobs from a queue, which `flask solidloop run` does not."""
    worker = leases.table.c
    about = sa.select(worker.queues, worker.threads, _age(worker.started_at).label("age"))
    serving = about.where(leases.IS_ALIVE, sa.func.cardinality(worker.queues) > 0)
    return connection.execute(serving).all()


def seconds_since_reap(connection: sa.Connection) -> float | None:
    age = connection.scalar(sa.select(_age(last_reap.c.ran_at)))
    return None if age is None else float(age)


def backlog(connection: sa.Connection, which: queue.Queue) -> tuple[int, float]:
    """How many jobs are due, and for how many seconds the oldest has been."""
    job, due = queue.table.c, queue.is_due(frozenset([which]))
    totals = sa.select(sa.func.count(), _age(sa.func.min(job.available_at))).where(due)
    count, wait = connection.execute(totals).one()
    return count, float(wait or 0)


def loops_by_status(connection: sa.Connection) -> dict[LoopStatus, int]:
    counts = sa.select(loops.table.c.status, sa.func.count()).group_by(loops.table.c.status)
    return {row[0]: row[1] for row in connection.execute(counts)}


def live_loops_of_others(connection: sa.Connection, agents: Collection[str]) -> Sequence[Any]:
    """The name of each agent that is not among these, and how many live loops it has."""
    loop, live = loops.table.c, [status for status in LoopStatus if status.is_live]
    counts = sa.select(loop.agent, sa.func.count()).group_by(loop.agent).order_by(loop.agent)
    return connection.execute(counts.where(loop.status.in_(live), loop.agent.not_in(agents))).all()


def _age(moment: sa.ColumnElement[Any]) -> sa.ColumnElement[Any]:
    return sa.extract("epoch", NOW - moment)


def long_loop_lockers(connection: sa.Connection, seconds: float) -> Sequence[Any]:
    """The transactions older than that which have changed a loop, and so keep it locked."""
    return connection.execute(_LOOP_LOCKERS, {"seconds": seconds}).all()


def slow_turns(connection: sa.Connection, *of_loops: sa.ColumnElement[bool]) -> Sequence[Any]:
    """By `agent`: the `turns` in flight for over a minute, and the oldest's `age` and `loop_id`.

    `silent` counts those that have shown no text.
    """
    turn, loop = table_of(Message).c, table_of(Loop).c
    has_text = sa.exists().where(live_text.c.message_id == turn.id)
    slow = sa.select(
        loop.agent,
        sa.func.count().label("turns"),
        sa.func.count().filter(~has_text).label("silent"),
        sa.cast(sa.extract("epoch", NOW - sa.func.min(turn.created_at)), sa.Double).label("age"),
        sa.func.array_agg(aggregate_order_by(loop.id, turn.created_at))[1].label("loop_id"),
    ).where(turn.status == "streaming", turn.created_at < NOW - SLOW_TURN, loop.id == turn.loop_id)
    return connection.execute(slow.where(*of_loops).group_by(loop.agent).order_by(loop.agent)).all()
