"""Creates, locks and removes loops."""

from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any

import psycopg
import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from flask_solidloop.limits import LARGEST_JSON
from flask_solidloop.store.models import Loop
from flask_solidloop.store.models.base import JSONB, NOW, table_of
from flask_solidloop.store.queries.batch import Batch
from flask_solidloop.store.queries.compiled import Compiled
from flask_solidloop.store.queries.rows import LoopRow
from flask_solidloop.store.states import LoopStatus
from flask_solidloop.store.transactions import is_conflict

table = table_of(Loop)


class LoopLocked(Exception):
    """Another transaction has kept the loop's family locked for longer than the caller waits."""


def _locking(*which: sa.ColumnElement[bool]) -> Compiled:
    # Ancestors have the smaller ids, so the root is locked first, and its lock guards the family.
    # NO KEY, because the host's foreign keys to a loop take KEY SHARE locks.
    rows = sa.select(*LoopRow.columns()).where(*which).order_by(table.c.id)
    locked = rows.with_for_update(key_share=True).subquery()
    return Compiled(sa.select(locked, NOW))  # Outside, so that the clock is read after any wait.


_own, _root = table.alias("own"), table.alias("root")
_is_own = _own.c.id == sa.bindparam("id")
_lineage = sa.select(sa.func.array_append(_own.c.ancestors, _own.c.id)).where(_is_own)
_root_id = sa.select(sa.func.coalesce(_own.c.ancestors[1], _own.c.id)).where(_is_own)
_free_root = sa.select(_root.c.id).where(_root.c.id == _root_id.scalar_subquery())
_IN_LINEAGE = table.c.id == sa.any_(sa.cast(_lineage.scalar_subquery(), table.c.ancestors.type))
_LOCK = _locking(_IN_LINEAGE)
_TRY_LOCK = _locking(
    _IN_LINEAGE, _free_root.with_for_update(key_share=True, skip_locked=True).exists()
)
_LOCK_THESE = _locking(table.c.id == sa.any_(sa.bindparam("ids", type_=table.c.ancestors.type)))
_SWAP_LOCK_TIMEOUT = Compiled(
    sa.select(
        sa.func.current_setting("lock_timeout"),
        sa.func.set_config("lock_timeout", sa.bindparam("timeout"), True),
    )
)
_CREATE = Compiled(insert(table).on_conflict_do_nothing().returning(*LoopRow.columns(), NOW))
_CLOCK = Compiled(sa.select(NOW))
_THIS = table.c.id == sa.bindparam("loop_id")
_STATUS = Compiled(sa.select(table.c.status, table.c.waiting_for).where(_THIS))
_HAS_SUBJECT_GONE = """
    SELECT true FROM pg_attribute JOIN pg_class ON pg_class.oid = attrelid
    JOIN pg_namespace ON pg_namespace.oid = relnamespace
    WHERE (nspname, relname, attname) = ('solid_loop', 'loops', 'subject_gone')"""

Locked = list[tuple[LoopRow, datetime]]


def lock_lineage_within(connection: sa.Connection, loop_id: int, seconds: float) -> Locked:
    """As `lock_lineage`, but raises `LoopLocked` after that time. The transaction stays usable."""
    locked = _read(_TRY_LOCK.run(connection, {"id": loop_id}))
    if locked or status_of(connection, loop_id) is None:
        return locked
    if not seconds:
        raise LoopLocked
    try:
        with connection.begin_nested():
            usual = _SWAP_LOCK_TIMEOUT.first_value(connection, {"timeout": f"{seconds}s"})
            locked = lock_lineage(connection, loop_id)
            _SWAP_LOCK_TIMEOUT.run(connection, {"timeout": usual})
            return locked
    except (sa.exc.OperationalError, sa.exc.TimeoutError) as error:
        if is_conflict(error):
            raise LoopLocked from None
        raise


def lock_lineage(connection: sa.Connection, loop_id: int) -> Locked:
    """Lock and read a loop and its ancestors, each with the time. Empty if it is deleted."""
    try:
        return _read(_LOCK.run(connection, {"id": loop_id}))
    except sa.exc.OperationalError as error:
        if isinstance(error.orig, psycopg.errors.SerializationFailure):
            error.add_detail(
                f"Loop {loop_id} has changed since this transaction took its snapshot. Roll back "
                "and try again, or change loops under READ COMMITTED."
            )
        if not isinstance(error.orig, psycopg.errors.QueryCanceled):
            raise
        raise sa.exc.TimeoutError(
            f"Another transaction kept loop {loop_id} locked past statement_timeout. Commit soon "
            "after a call that changes a loop."
        ) from None


def lock_descendants(connection: sa.Connection, ids: list[int]) -> Locked:
    """Their root must be locked already."""
    return _read(_LOCK_THESE.run(connection, {"ids": ids}))


def descendants(loop_id: int) -> sa.CTE:
    """The `id` and `status` of a loop's children, and of theirs."""
    members = sa.select(table.c.id, table.c.status)
    below = members.where(table.c.parent_id == loop_id).cte(recursive=True)
    return below.union_all(members.where(table.c.parent_id == below.c.id))


def unfinished_descendants(connection: sa.Connection, loop_id: int) -> list[int]:
    """Those that are neither completed nor stopped."""
    below = descendants(loop_id)
    unfinished = below.c.status.not_in([LoopStatus.COMPLETED, LoopStatus.STOPPED])
    return list(connection.scalars(sa.select(below.c.id).where(unfinished)))


def is_about(rows: sa.Table, subjects: Sequence[tuple[str, str]]) -> sa.ColumnElement[bool]:
    """Whether a row of that table has one of these subjects, of which there may be many."""
    columns = (sa.literal(list(each), sa.ARRAY(sa.Text)) for each in zip(*subjects, strict=True))
    given = sa.func.unnest(*columns).table_valued("type", "id").render_derived()
    return sa.tuple_(rows.c.subject_type, rows.c.subject_id).in_(sa.select(given))


def can_mark_subjects_gone(connection: sa.Connection) -> bool:
    """False while the host writes to a database that has not been upgraded yet."""
    return bool(connection.exec_driver_sql(_HAS_SUBJECT_GONE).scalar())


def mark_subjects_gone(connection: sa.Connection, subjects: Sequence[tuple[str, str]]) -> None:
    """Their keys are freed too, or `start(key=)` would find them for the next row."""
    about = sa.select(table.c.id).where(is_about(table, subjects), ~table.c.subject_gone)
    locked = about.order_by(table.c.id).with_for_update().correlate(None)
    gone = table.update().values(subject_gone=True, key=None, revision=table.c.revision + 1)
    connection.execute(gone.where(table.c.id.in_(locked)))


def create(connection: sa.Connection, **values: Any) -> Locked:
    """Creates none if the key is taken."""
    return _read(_CREATE.run(connection, values))


def clock(connection: sa.Connection) -> datetime:
    now: datetime = _CLOCK.first_value(connection, {})
    return now


STARTED_AS = sa.func.coalesce(table.c.first_agent, table.c.agent)
"""The agent under which a loop's key finds it, also after a hand-over."""


def find_by_key(
    connection: sa.Connection, agent: str, **values: str | None
) -> tuple[int, str | None]:
    """The loop's id and its tenant."""
    query = sa.select(table.c.id, table.c.tenant).filter_by(**values)
    found = connection.execute(query.where(STARTED_AS.in_([agent]))).one()
    return found.id, found.tenant


def merge_state(connection: sa.Connection, loop_id: int, values: dict[str, Any]) -> None:
    """Add these keys to the loop's state, or raise `ValueError` as `check_state_size` does."""
    check_state_size(connection, loop_id, values)
    connection.execute(table.update().filter_by(id=loop_id).values(state=_state_with(values)))


def check_state_size(connection: sa.Connection, loop_id: int, values: dict[str, Any]) -> None:
    """Refuse keys that would grow the state past the limit. One that is past it may shrink."""
    old, new = (sa.func.length(sa.cast(s, sa.Text)) for s in (table.c.state, _state_with(values)))
    too_large = sa.select(new).where(table.c.id == loop_id, new > LARGEST_JSON, new > old)
    if size := connection.scalar(too_large):
        raise ValueError(
            f"A loop's state takes up to {LARGEST_JSON:,} characters of JSON, and this would make "
            f"it {size:,}. Set keys that you no longer need to None, or use a table of your own."
        )


def _state_with(values: dict[str, Any]) -> sa.ColumnElement[Any]:
    return table.c.state.op("||")(sa.literal(values, JSONB))


def system_prompt(connection: sa.Connection, loop_id: int) -> str | None:
    prompt: str | None = connection.scalar(sa.select(table.c.system_prompt).filter_by(id=loop_id))
    return prompt


def status_of(connection: sa.Connection, loop_id: int) -> Any:
    """Its `status` and `waiting_for`, without a lock. `None` if it has been deleted."""
    return next(iter(_STATUS.run(connection, {"loop_id": loop_id})), None)


def set_system_prompt(batch: Batch, loop_id: int, prompt: str | None) -> None:
    batch.update(table, loop_id, {"system_prompt": prompt})


def delete(connection: sa.Connection, loop_id: int) -> None:
    """Foreign keys take its children and all their rows along."""
    connection.execute(table.delete().where(table.c.id == loop_id))


def _read(result: Iterable[Sequence[Any]]) -> Locked:
    return [(LoopRow(*row[:-1]), row[-1]) for row in result]
