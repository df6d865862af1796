"""What workers tell each other: that they are alive, which claims they hold, when they reaped."""

from collections.abc import Collection
from datetime import timedelta
from typing import Any
from uuid import UUID, uuid4

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from flask_solidloop.store.models import Worker, last_reap
from flask_solidloop.store.models.base import NOW, table_of
from flask_solidloop.store.queries import callbacks, calls, loops, queue
from flask_solidloop.store.queries.compiled import Compiled
from flask_solidloop.store.queries.rows import WorkRow
from flask_solidloop.store.transactions import is_conflict

table = table_of(Worker)

IS_ALIVE = table.c.alive_until > NOW
_FORGET_AFTER = timedelta(hours=1)

_CLAIMABLE = (loops.table, calls.table, callbacks.table)
_IDS = sa.ARRAY(sa.BigInteger)
_CLAIMS = sa.union_all(
    *(
        sa.select(work.c.claim).where(work.c.id == sa.any_(sa.bindparam(work.name, type_=_IDS)))
        for work in _CLAIMABLE
    )
)


class TablesLocked(Exception):
    """A migration has locked our tables. A heartbeat that waited for it would lose its leases."""


def _lock_key(worker_id: Any) -> sa.ColumnElement[int]:
    return sa.func.hashtextextended(sa.cast(worker_id, sa.Text), 0)


_SERVER_STARTED_AT = sa.func.pg_postmaster_start_time()
_IS_UNLOCKED = sa.case(  # A CASE, so that only these rows' locks are tried.
    (
        (table.c.server_started_at == _SERVER_STARTED_AT) & ~table.c.is_dead,
        sa.func.pg_try_advisory_xact_lock(_lock_key(table.c.id)),
    ),
    else_=False,
)
_UNLOCKED = Compiled(sa.select(table.c.id).where(table.c.id != sa.bindparam("own"), _IS_UNLOCKED))


def new_token(worker_id: UUID) -> UUID:
    """A claim's token. Its first half is that of its worker's id."""
    return UUID(bytes=worker_id.bytes[:8] + uuid4().bytes[8:])


def has_lapsed(
    token: sa.ColumnElement[Any], is_past_first_lease: sa.ColumnElement[bool], lease: timedelta
) -> sa.ColumnElement[bool]:
    """Whether a claim's worker is dead, or has not renewed it."""

    def first_half(value: sa.ColumnElement[Any]) -> sa.ColumnElement[str]:
        return sa.func.left(sa.cast(value, sa.Text), 18)

    renewed = sa.select(sa.func.unnest(table.c.held)).where(IS_ALIVE)
    # While the database was down nobody could renew, so workers get one lease to come back.
    restart = _SERVER_STARTED_AT
    settled = (restart + lease < NOW) | ~sa.exists().where(table.c.seen_at < restart)
    is_dead = first_half(token).in_(sa.select(first_half(table.c.id)).where(table.c.is_dead))
    return (is_past_first_lease & token.not_in(renewed) & settled) | is_dead


def hold_lock(connection: sa.Connection, worker_id: UUID) -> Any:
    """Take the lock that shows the worker to be alive until this connection closes.

    Returns its `server_started_at`. The lock is shared, since an earlier connection of the same
    worker may linger on the server.
    """
    lock = sa.func.pg_advisory_lock_shared(_lock_key(str(worker_id)))
    return connection.scalar(sa.select(_SERVER_STARTED_AT, lock))


def unlocked_workers(connection: sa.Connection, own_id: UUID) -> list[UUID]:
    """The other workers that have held their lock on this very server, and no longer do."""
    return [worker_id for (worker_id,) in _UNLOCKED.run(connection, {"own": own_id})]


def mark_dead(connection: sa.Connection, worker_id: UUID) -> bool:
    """Unless it has its lock again. The jobs that it had taken go back to the queue."""
    dying = table.update().where(sa.case((table.c.id == worker_id, _IS_UNLOCKED), else_=False))
    if is_dead := connection.execute(dying.values(is_dead=True, alive_until=NOW)).rowcount > 0:
        queue.requeue_taken(connection, worker_id)
    return is_dead


def renew(
    connection: sa.Connection, worker: dict[str, Any], held: Collection[UUID], seconds: float
) -> None:
    """Renews all of a process's leases in one statement, on a row that nobody else locks."""
    fresh = {"held": list(held), "alive_until": NOW + timedelta(seconds=seconds), "seen_at": NOW}
    fresh |= {"is_dead": False, "server_started_at": worker.get("server_started_at")}
    connection.execute(
        insert(table)
        .values(worker | fresh)
        .on_conflict_do_update(index_elements=["id"], set_=fresh)
    )


def current_claims(connection: sa.Connection, rows: Collection[WorkRow]) -> set[UUID | None]:
    """The tokens that these rows hold now. The connection must be in autocommit."""
    ids = {work.name: [row.id for row in rows if row.table is work] for work in _CLAIMABLE}
    connection.exec_driver_sql("BEGIN")
    connection.exec_driver_sql("SET LOCAL lock_timeout = '100ms'")
    try:
        return set(connection.scalars(_CLAIMS, ids))
    except sa.exc.OperationalError as error:
        if is_conflict(error):
            raise TablesLocked from None
        raise
    finally:
        connection.commit()


def remove_worker(connection: sa.Connection, worker_id: UUID) -> None:
    connection.execute(table.delete().filter_by(id=worker_id))


def note_reaper_pass(connection: sa.Connection, worker_id: UUID | None) -> None:
    """Record a reaper pass, and delete old workers. It needs autocommit, or renewals would wait."""
    ran = insert(last_reap).values(ran_at=NOW)
    connection.execute(ran.on_conflict_do_update(index_elements=["id"], set_={"ran_at": NOW}))
    connection.execute(table.delete().where(table.c.alive_until < NOW - _FORGET_AFTER))
    if worker_id:
        connection.execute(table.update().filter_by(id=worker_id).values(reaped_at=NOW))
