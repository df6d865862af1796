"""What workers tell each other: that they live, which claims they hold, when they reaped."""

from collections.abc import Collection
from datetime import timedelta
from typing import Any
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from flask_solidloop.store.models import Worker, last_reap
from flask_solidloop.store.models.base import NOW, table_of
from flask_solidloop.store.queries import callbacks, calls, loops
from flask_solidloop.store.queries.rows import WorkRow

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


def renew(
    connection: sa.Connection, worker: dict[str, Any], held: Collection[UUID], seconds: float
) -> None:
    """Renews all of a process's leases in one statement, on a row that nobody else locks."""
    fresh = {"held": list(held), "alive_until": NOW + timedelta(seconds=seconds), "seen_at": NOW}
    connection.execute(
        insert(table)
        .values(worker | fresh)
        .on_conflict_do_update(index_elements=["id"], set_=fresh)
    )


def current_claims(connection: sa.Connection, rows: Collection[WorkRow]) -> set[UUID | None]:
    """The tokens that these rows hold now."""
    ids = {work.name: [row.id for row in rows if row.table is work] for work in _CLAIMABLE}
    return set(connection.scalars(_CLAIMS, ids))


def remove_worker(connection: sa.Connection, worker_id: UUID) -> None:
    connection.execute(table.delete().filter_by(id=worker_id))


def note_reap(connection: sa.Connection, worker_id: UUID | None) -> None:
    """Each statement must commit by itself, since it takes a lock that a renewal needs."""
    ran = insert(last_reap).values(ran_at=NOW)
    connection.execute(ran.on_conflict_do_update(index_elements=["id"], set_={"ran_at": NOW}))
    connection.execute(table.delete().where(table.c.alive_until < NOW - _FORGET_AFTER))
    if worker_id:
        connection.execute(table.update().filter_by(id=worker_id).values(reaped_at=NOW))
