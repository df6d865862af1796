"""The order in which jobs are taken: the highest priority first, and within it tenants in turn.

A lane holds the due jobs of one priority and one tenant. It is a suffix of `queue_name`, so the
table's own index finds the next lane in one lookup. A job that is not due yet has no suffix, and
gets its lane when its time comes. Suffixes are digits of a fixed width, which every collation
sorts alike.
"""

import json
from collections.abc import Callable
from functools import lru_cache
from hashlib import blake2b
from typing import Any, NewType, TypeAlias

import sqlalchemy as sa

from flask_solidloop.limits import HIGHEST_PRIORITY

Lane = NewType("Lane", str)
Execute: TypeAlias = Callable[[str, dict[str, Any]], Any]
"""A psycopg cursor's `execute`, or a connection's `exec_driver_sql`, inside a transaction."""

_RANK_DIGITS, _WIDTH = 10, 30
FIRST, LAST = "_1" + "0" * _WIDTH, "_1" + "9" * _WIDTH
"""Every lane's suffix lies between these two."""
_REMEMBERED_RANKS = 32


def digits_of(text: str) -> str:
    return f"{int.from_bytes(blake2b(text.encode(), digest_size=8).digest()):020}"


@lru_cache(maxsize=4096)
def lane_of(priority: int, tenant: str | None, agent: str) -> Lane:
    """Loops with no tenant take turns by agent."""
    owner = f"agent {agent}" if tenant is None else f"tenant {tenant}"
    return Lane(f"_1{HIGHEST_PRIORITY - priority:0{_RANK_DIGITS}}{digits_of(owner)}")


def rank_of(lane: str) -> str:
    """The start of a lane's name. The higher the priority, the earlier it sorts."""
    return lane[: 2 + _RANK_DIGITS]


# A job from release 0.1 names no lane.
OWN_LANE = f"coalesce(message #>> '{{options,lane}}', '{lane_of(0, None, '')}')"
"""SQL for the suffix of a job that is due."""
NOTIFY = "pg_notify('dramatiq.' || (message ->> 'queue_name') || '.enqueue', '')"

_PREFIX = "%(prefix)s::text"
_START, _END = f"{_PREFIX} || '{FIRST}'", f"{_PREFIX} || '{LAST}'"


def _first(column: str, after: str, until: str = _END) -> str:
    return f"""
        SELECT {column} FROM dramatiq.queue
        WHERE state = 'queued' AND queue_name > {after} AND queue_name <= {until}
        ORDER BY queue_name, available_at, position LIMIT 1"""


def updating_next(assignments: str, returned: str) -> str:
    """A statement for `Rotation.advance`, which updates the job whose turn it is."""
    rank = f"left(right(queue_name, {len(FIRST)}), {len(rank_of(FIRST))}) AS rank"
    cursor = f"(SELECT {_PREFIX} || (%(cursors)s::jsonb ->> rank) FROM top)"
    end_of_rank = f"(SELECT {_PREFIX} || rpad(rank, {len(FIRST)}, '9') FROM top)"
    return f"""
        WITH top AS ({_first(rank, _START)})
        UPDATE dramatiq.queue SET {assignments} WHERE message_id = coalesce(
            ({_first("message_id", cursor, end_of_rank)} FOR UPDATE SKIP LOCKED),
            ({_first("message_id", _START)} FOR UPDATE SKIP LOCKED))
        RETURNING {OWN_LANE}, {returned}"""


_TAKE = updating_next(
    "state = 'consumed', worker_id = %(worker)s, consumed_at = now(), mtime = now()",
    "message::text",
)
_MOVE_DUE = f"""
    UPDATE dramatiq.queue SET queue_name = queue_name || {OWN_LANE}
    WHERE message_id = ANY (ARRAY(
        SELECT message_id FROM dramatiq.queue
        WHERE state = 'queued' AND queue_name = {_PREFIX} AND available_at <= now()
        ORDER BY available_at LIMIT 1000 FOR UPDATE SKIP LOCKED))"""
_FIRST_TWO = f"""
    WITH first AS ({_first("queue_name", _START)})
    SELECT right(queue_name, {len(FIRST)})
    FROM (TABLE first UNION ALL ({_first("queue_name", "(TABLE first)")})) lanes"""
# A plan that was cached while the table was empty would scan and sort a whole backlog. A later
# statement that has to scan then seems so costly that PostgreSQL would compile it.
_USE_THE_INDEX = """
    SELECT set_config('enable_seqscan', 'off', true), set_config('enable_sort', 'off', true),
        set_config('jit', 'off', true)"""


class Rotation:
    """Visits in turn the lanes whose `queue_name` begins with `prefix`."""

    def __init__(self, prefix: str, cursors: dict[str, str] | None = None) -> None:
        self.prefix = prefix
        self.cursors = dict(cursors or {})
        """By rank: the lane that was served last."""

    def advance(self, execute: Execute, statement: str, count: int, **values: Any) -> list[Any]:
        """Run an `updating_next` on up to `count` jobs, and return what it returns for each."""
        execute(_USE_THE_INDEX, {})
        returned: list[Any] = []
        for _ in range(count):
            values |= {"prefix": self.prefix, "cursors": json.dumps(self.cursors)}
            if not (row := execute(statement, values).fetchone()):
                break
            if len(self.cursors) > _REMEMBERED_RANKS:
                self.cursors.clear()
            self.cursors[rank_of(row[0])] = row[0]
            returned.append(row[1])
        return returned

    def take(self, execute: Execute, worker_id: str, count: int) -> list[str]:
        """Mark up to `count` due jobs of a queue as that worker's, and return their messages."""
        execute(_MOVE_DUE, {"prefix": self.prefix})
        return self.advance(execute, _TAKE, count, worker=worker_id)


def first_two(connection: sa.Connection, queue_name: str) -> list[Lane]:
    """The first two lanes that have due jobs. They show whether any lane has a rival."""
    connection.exec_driver_sql(_MOVE_DUE, {"prefix": queue_name})
    return list(connection.exec_driver_sql(_FIRST_TWO, {"prefix": queue_name}).scalars())
