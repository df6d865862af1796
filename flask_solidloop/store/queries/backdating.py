"""For tests: makes everything that we stored older, which is the same as time passing."""

from datetime import timedelta

import sqlalchemy as sa

from flask_solidloop.store.models import metadata
from flask_solidloop.store.models.base import interval
from flask_solidloop.store.queries import queue


def backdate(connection: sa.Connection, span: timedelta) -> None:
    for table in [*metadata.sorted_tables, queue.table]:
        times = {
            column: column - interval(span)
            for column in table.c
            if isinstance(column.type, sa.DateTime)
        }
        if times:
            connection.execute(table.update().values(times))
