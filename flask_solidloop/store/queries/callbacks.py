"""Reads and deletes the pending runs of hooks that follow a commit. Lock their loop first."""

import sqlalchemy as sa

from flask_solidloop.store.models import Callback
from flask_solidloop.store.models.base import table_of
from flask_solidloop.store.queries.compiled import Compiled
from flask_solidloop.store.queries.rows import CallbackRow

table = table_of(Callback)


_READ = Compiled(sa.select(*CallbackRow.columns()).where(table.c.id == sa.bindparam("id")))


def read(connection: sa.Connection, callback_id: int) -> CallbackRow | None:
    return next((CallbackRow(*row) for row in _READ.run(connection, {"id": callback_id})), None)


def delete(connection: sa.Connection, callback_id: int) -> None:
    connection.execute(table.delete().filter_by(id=callback_id))
