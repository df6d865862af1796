"""Removes a subject from every table."""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from flask_solidloop.store import calls, events, inbound, live, loops

ERASED = "[erased]"
"""In place of the name of whoever decided a call or made a request, in other people's loops."""

Subject = tuple[str, str]


def roots(connection: sa.Connection, subject: Subject) -> Sequence[int]:
    return connection.scalars(_roots(subject)).all()


def erase(connection: sa.Connection, subject: Subject, name: str) -> list[int]:
    """Returns the ids of the loops. Children and forks have the subject of their origin."""
    erased: list[int] = []
    # FOR UPDATE at once: raising a weaker lock would deadlock with a tool that refers to its loop.
    # A lock that was waited for may have been a fork's, hence the next round.
    while connection.execute(_roots(subject).with_for_update()).all():
        about = loops.table.delete().where(_is_about(loops.table, subject))
        erased += connection.scalars(about.returning(loops.table.c.id))
    live.sweep(connection)
    for table in inbound.table, events.table:
        connection.execute(table.delete().where(_is_about(table, subject)))

    decided = calls.table.update().where(calls.table.c.decided_by == name)
    connection.execute(decided.values(decided_by=ERASED))
    asked = events.table.update().where(events.table.c.by == name)
    connection.execute(asked.where(events.table.c.loop_id.is_not(None)).values(by=ERASED))
    return erased


def _roots(subject: Subject) -> sa.Select[Any]:
    loop = loops.table.c
    about = sa.select(loop.id).where(_is_about(loops.table, subject), loop.parent_id.is_(None))
    return about.order_by(loop.id)


def _is_about(table: sa.Table, subject: Subject) -> sa.ColumnElement[bool]:
    return (table.c.subject_type == subject[0]) & (table.c.subject_id == subject[1])
