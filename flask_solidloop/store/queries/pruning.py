"""Deletes what has expired, a short transaction at a time, around what the host holds on to."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import sqlalchemy as sa

from flask_solidloop.store.queries.expiry import Expired, Ids
from flask_solidloop.store.transactions import holder_of, is_transient

PRUNE_LOCK = int.from_bytes(b"solidpr")

# A deferred foreign key would object only at the commit, and so undo the whole batch. The host's
# ON DELETE may reach rows that it has locked. A page's estimate can be high enough to be compiled.
_SET_UP = "SET CONSTRAINTS ALL IMMEDIATE", "SET LOCAL lock_timeout = '500ms'", "SET LOCAL jit = off"


@dataclass
class Batch:
    deleted: int = 0
    held: dict[int, str] = field(default_factory=dict)
    """The table of the host's that refers to it, by the id of a row that stays."""


def batches(connection: sa.Connection, expired: Expired, *, give_way: bool) -> Iterator[Batch]:
    """Yields each after its commit. With `give_way`, it ends if another such run is at work."""
    last = None
    while True:
        batch = Batch()
        with connection.begin():
            for statement in _SET_UP:
                connection.exec_driver_sql(statement)
            # The lock ends with the transaction, so it works behind PgBouncer.
            turn = f"SELECT pg_try_advisory_xact_lock({PRUNE_LOCK})"
            if give_way and not connection.exec_driver_sql(turn).scalar():
                return
            if not (page := expired.page(connection, last)):
                return
            last = page[-1]
            if ids := expired.take(connection, [row.id for row in page]):
                _delete(connection, expired, sorted(ids), batch)
        yield batch


def _delete(connection: sa.Connection, expired: Expired, ids: Ids, batch: Batch) -> None:
    """Halves the batch until it has singled out the rows that cannot go."""
    try:
        with connection.begin_nested():
            expired.delete(connection, ids)
    except sa.exc.DBAPIError as error:
        is_held = isinstance(error, sa.exc.IntegrityError)
        if error.connection_invalidated or not (is_held or is_transient(error)):
            raise
        if len(ids) > 1:
            _delete(connection, expired, ids[: len(ids) // 2], batch)
            _delete(connection, expired, ids[len(ids) // 2 :], batch)
        elif is_held:
            batch.held[ids[0]] = holder_of(error)
    else:
        batch.deleted += len(ids)
