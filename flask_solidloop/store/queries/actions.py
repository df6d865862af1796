"""Records what operators do, and keeps the progress of their actions on many loops."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import sqlalchemy as sa

from flask_solidloop.store.models import Action, BulkAction
from flask_solidloop.store.models.base import NOW, interval, table_of

table, bulk_table = table_of(Action), table_of(BulkAction)
_action, _bulk = table.c, bulk_table.c

KEPT_UNCONFIRMED, KEPT_FINISHED = timedelta(hours=1), timedelta(days=7)


def record(
    connection: sa.Connection, loop_id: int, by: str, what: str, bulk_id: int | None = None
) -> None:
    connection.execute(table.insert().values(loop_id=loop_id, by=by, what=what, bulk_id=bulk_id))


def was_applied(bulk_id: int, loop_id: sa.ColumnElement[int]) -> sa.Exists:
    return sa.exists().where(_action.bulk_id == bulk_id, _action.loop_id == loop_id)


def take_batch(connection: sa.Connection, size: int, lease: timedelta) -> Any:
    """The bulk action that has been due longest, with its next ids as `batch`. It is leased."""
    due = sa.select(_bulk.id).where(_bulk.due_at <= NOW).order_by(_bulk.due_at).limit(1)
    first = due.with_for_update(skip_locked=True).scalar_subquery()
    batch = _bulk.loop_ids[
        sa.cast(_bulk.position + 1, sa.Integer) : sa.cast(_bulk.position + size, sa.Integer)
    ]
    taking = bulk_table.update().where(_bulk.id == first).values(due_at=NOW + interval(lease))
    columns = _bulk["id", "verb", "by", "filters", "position", "total", "refusals"]
    return connection.execute(taking.returning(*columns, batch.label("batch"))).first()


def finish_batch(
    connection: sa.Connection, taken: Any, refused: int, named: dict[str, str]
) -> None:
    """Count the batch, unless another worker has. A cancelled action stays finished."""
    batch: Sequence[int] = taken.batch
    applied = sa.select(sa.func.count()).where(
        _action.bulk_id == taken.id, _action.loop_id.in_(batch)
    )
    counting = bulk_table.update().where(_bulk.id == taken.id, _bulk.position == taken.position)
    connection.execute(
        counting.values(
            position=taken.position + len(batch),
            applied=_bulk.applied + applied.scalar_subquery(),
            refused=_bulk.refused + refused,
            refusals=named,
            due_at=sa.case((_bulk.finished_at.is_(None), NOW)),
        )
    )
    if taken.position + len(batch) >= taken.total:
        finish(connection, taken.id)


def finish(connection: sa.Connection, bulk_id: int, cancelled_by: str | None = None) -> None:
    unfinished = bulk_table.update().where(_bulk.id == bulk_id, _bulk.finished_at.is_(None))
    connection.execute(
        unfinished.values(finished_at=NOW, cancelled_by=cancelled_by, due_at=None, loop_ids=[])
    )


def confirm(connection: sa.Connection, bulk_id: int, by: str) -> bool:
    """`False` if it has been confirmed or cancelled already, or its count is too old."""
    is_open = _bulk.due_at.is_(None) & _bulk.finished_at.is_(None)
    is_fresh = _bulk.created_at > NOW - interval(KEPT_UNCONFIRMED)
    confirming = bulk_table.update().where(_bulk.id == bulk_id, is_open, is_fresh)
    return connection.execute(confirming.values(due_at=NOW, by=by)).rowcount > 0


def forget_old_bulk_actions(connection: sa.Connection) -> None:
    """Each loop keeps its own record."""
    was_left = _bulk.finished_at.is_(None) & (_bulk.created_at < NOW - interval(KEPT_UNCONFIRMED))
    is_old = was_left | (_bulk.finished_at < NOW - interval(KEPT_FINISHED))
    connection.execute(bulk_table.delete().where(_bulk.due_at.is_(None), is_old))
