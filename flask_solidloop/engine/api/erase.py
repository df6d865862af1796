"""`solidloop.erase(subject)`. Steps in flight find their loops gone, and write nothing."""

from collections.abc import Iterable
from functools import partial
from itertools import count

import psycopg
import sqlalchemy as sa

from flask_solidloop.engine.api import inputs
from flask_solidloop.engine.runtime import Runtime
from flask_solidloop.engine.state.change import Change
from flask_solidloop.engine.state.commit import change_in_host_transaction
from flask_solidloop.engine.state.held_controls import held_controls_for_any
from flask_solidloop.errors import SolidLoopError
from flask_solidloop.store import cascades, subjects
from flask_solidloop.store.queries import erasure
from flask_solidloop.store.queries.erasure import Subjects
from flask_solidloop.store.transactions import deleting

MAX_DEADLOCKS = 3


def erase(runtime: Runtime, row: object, aliases: Iterable[str]) -> None:
    session = runtime.db.session()
    with session.no_autoflush:  # The host may have marked the row for deletion already.
        erased = [subjects.identify(row, by_key_alone=True)]
        owned = () if isinstance(row, str) else cascades.deleted_with(session, subjects.unwrap(row))
    erased += [subjects.identify(each) for each in owned if sa.orm.util.has_identity(each)]
    names = [*map(inputs.name_of, erased), *([aliases] if isinstance(aliases, str) else aliases)]

    with change_in_host_transaction(runtime) as change:
        if (held := held_controls_for_any(erasure.roots(change.connection, erased))) is not None:
            held.append(partial(_erase, erased=erased, names=names))
        else:
            _erase(change, erased, names)


def _erase(change: Change, erased: Subjects, names: list[str]) -> None:
    change.changed_loop_ids.update(_delete_rows(change, erased, names))
    for loop in list(change.loops.values()):
        if (loop.subject_type, loop.subject_id) in erased:
            change.forget(loop)


def _delete_rows(change: Change, erased: Subjects, names: list[str]) -> list[int]:
    for attempt in count(1):
        try:
            with deleting(change.connection, f"what is stored about {names[0]}"):
                loop_ids = erasure.erase(change.connection, erased, names)
                _require_complete(change, erased, names)
                return loop_ids
        except sa.exc.OperationalError as error:
            is_deadlock = isinstance(error.orig, psycopg.errors.DeadlockDetected)
            if not is_deadlock or attempt > MAX_DEADLOCKS:
                raise
    raise AssertionError


def _require_complete(change: Change, erased: Subjects, names: list[str]) -> None:
    """A transaction that reads from one snapshot cannot see, or delete, what came after it."""
    if change.connection.get_isolation_level() == "READ COMMITTED":
        return
    with change.runtime.engine.connect() as other:
        if erasure.has_missed_rows(other, erased, names):
            raise SolidLoopError(
                f"Nothing was erased: more has been stored about {names[0]} since this transaction "
                "took its snapshot. Roll back, and call erase() again."
            )
