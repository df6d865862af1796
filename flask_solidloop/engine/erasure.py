"""`solidloop.erase(subject)`. Steps in flight find their loops gone, and write nothing."""

from functools import partial
from itertools import count

import psycopg
import sqlalchemy as sa

from flask_solidloop.engine import inputs
from flask_solidloop.engine.change import Change
from flask_solidloop.engine.commit import join
from flask_solidloop.engine.own_step import held_for_any
from flask_solidloop.engine.runtime import Runtime
from flask_solidloop.store import erasure, subjects
from flask_solidloop.store.erasure import Subject
from flask_solidloop.store.transactions import deleting

MOST_DEADLOCKS = 3


def erase(runtime: Runtime, row: object) -> None:
    subject = subjects.identify(row, by_key_alone=True)
    change = Change(runtime)
    if (held := held_for_any(erasure.roots(change.connection, subject))) is not None:
        return held.append(partial(_erase, subject=subject))
    _erase(change, subject)
    return join(change)


def _erase(change: Change, subject: Subject) -> None:
    change.saved.update(_delete_rows(change.connection, subject))
    for loop in list(change.loops.values()):
        if (loop.subject_type, loop.subject_id) == subject:
            change.forget(loop)


def _delete_rows(connection: sa.Connection, subject: Subject) -> list[int]:
    name = inputs.name_of(subject)
    for attempt in count(1):
        try:
            with deleting(connection, f"what is stored about {name}"):
                return erasure.erase(connection, subject, name)
        except sa.exc.OperationalError as error:
            is_deadlock = isinstance(error.orig, psycopg.errors.DeadlockDetected)
            if not is_deadlock or attempt > MOST_DEADLOCKS:
                raise
    raise AssertionError
