"""Removes subjects from every table."""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from flask_solidloop.store.queries import (
    actions,
    calls,
    events,
    inbound_sessions,
    live,
    loops,
    oauth,
)

ERASED = "[erased]"
"""In place of the name of whoever decided a call or made a request, in other people's loops."""

Subjects = Sequence[tuple[str, str]]

_call, _event = calls.table.c, events.table.c
_PEOPLE = _call.decided_by, _call.answered_by


def roots(connection: sa.Connection, subjects: Subjects) -> Sequence[int]:
    return connection.scalars(_roots(subjects)).all()


def erase(connection: sa.Connection, subjects: Subjects, names: Sequence[str]) -> list[int]:
    """Returns the ids of the loops. Children and forks have the subject of their origin."""
    erased: list[int] = []
    # FOR UPDATE at once: raising a weaker lock would deadlock with a tool that refers to its loop.
    # A lock that was waited for may have been a fork's, hence the next round.
    while connection.execute(_roots(subjects).with_for_update()).all():
        about = loops.table.delete().where(loops.is_about(loops.table, subjects))
        erased += connection.scalars(about.returning(loops.table.c.id))
    live.sweep(connection)
    oauth.forget(connection, subjects, names)
    for table in inbound_sessions.table, events.table:
        connection.execute(table.delete().where(loops.is_about(table, subjects)))
    for person in _PEOPLE:
        connection.execute(
            calls.table.update().where(_is_among(person, names)).values({person: ERASED})
        )
    connection.execute(events.table.update().where(_asked_by(names)).values(by=ERASED))
    for operator in *actions.bulk_table.c["by", "cancelled_by"], actions.table.c.by:
        named = sa.update(operator.table).where(operator.in_(names))
        connection.execute(named.values({operator: ERASED}))
    return erased


def has_missed_rows(other: sa.Connection, subjects: Subjects, names: Sequence[str]) -> bool:
    """Asked on a second connection after `erase`, whose own rows are locked and so are skipped."""
    tables = loops.table, inbound_sessions.table, events.table
    deleted = [loops.is_about(table, subjects) for table in tables]
    deleted += [oauth.is_of(table, subjects, names) for table in oauth.TABLES]
    return any(
        other.scalar(
            sa.select(sa.true())
            .where(condition)
            .limit(1)
            .with_for_update(read=True, key_share=is_deleted, skip_locked=True)
        )
        for is_deleted, conditions in [
            (True, deleted),
            (
                False,
                [
                    _asked_by(names),
                    *(_is_among(by, names) for by in (*_PEOPLE, actions.table.c.by)),
                ],
            ),
        ]
        for condition in conditions
    )


def _roots(subjects: Subjects) -> sa.Select[Any]:
    loop = loops.table.c
    about = sa.select(loop.id).where(loops.is_about(loops.table, subjects))
    return about.where(loop.parent_id.is_(None)).order_by(loop.id)


def _is_among(person: sa.ColumnElement[Any], names: Sequence[str]) -> sa.ColumnElement[bool]:
    return person == sa.any_(sa.literal(list(names), sa.ARRAY(sa.Text)))


def _asked_by(names: Sequence[str]) -> sa.ColumnElement[bool]:
    return _is_among(_event.by, names) & _event.loop_id.is_not(None)
