"""Inspects and restricts `db.session`, whose transaction the host's code and ours share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

import sqlalchemy as sa
from flask import g
from sqlalchemy.orm import Session, SessionTransaction, scoped_session

from flask_solidloop.errors import SolidLoopError
from flask_solidloop.store.models import Base

_CONNECTIONS, _ON_BEGIN, _PINNED = "solidloop.connections", "solidloop.on_begin", "_solidloop_db"
_HAS_WRITTEN = sa.select(sa.func.pg_current_xact_id_if_assigned().is_not(None))

# Not `event.contains`, which goes by `id()`, and takes a new object for one that has been freed.
_watched: WeakSet[scoped_session[Any]] = WeakSet()


def watch(sessions: scoped_session[Any], before_flush: Callable[..., None]) -> None:
    """Prepares `db.session` for the rest of this module, once however many apps share it."""
    if sessions not in _watched:
        _watched.add(sessions)
        sa.event.listen(sessions, "after_begin", _after_begin)
        sa.event.listen(sessions, "before_flush", before_flush)
        create = sessions.registry.createfunc
        sessions.registry.createfunc = lambda: g.get(_PINNED, {}).get(sessions) or create()


def pin(sessions: scoped_session[Any]) -> Session:
    """This app context's session. It stays so, even if the host's code calls `remove()`."""
    session: Session = g.setdefault(_PINNED, {}).setdefault(sessions, sessions())
    return session


def on_begin(session: Session, listener: Callable[[sa.Connection], None]) -> None:
    session.info[_ON_BEGIN] = listener


def connections_of(session: Session) -> list[sa.Connection]:
    return [each for each in session.info.get(_CONNECTIONS, ()) if each.in_transaction()]


def has_written(session: Session) -> bool:
    """Whether a rollback would lose anything, on any bind. Only PostgreSQL can say no."""
    session.flush()
    return any(
        connection.dialect.name != "postgresql" or connection.scalar(_HAS_WRITTEN)
        for connection in connections_of(session)
    )


def commit_keeping_rows(session: Session) -> None:
    """Gives the connection back. Rows stay loaded, so that reading one does not take it again."""
    if not session.in_transaction():
        return
    expires, session.expire_on_commit = session.expire_on_commit, False
    try:
        session.commit()
    finally:
        session.expire_on_commit = expires


def roll_back(session: Session) -> None:
    """Roll back, also if the connection is gone, and the transaction with it."""
    try:
        session.rollback()
    except sa.exc.DBAPIError:
        session.invalidate()


def expire_ours(session: Session) -> None:
    """The engine writes past the ORM, which has to read our rows again afterwards."""
    session.flush()
    for row in list(session.identity_map.values()):
        if isinstance(row, Base) and len(vars(row)) > 1:  # With its state alone, it is expired.
            session.expire(row)


@contextmanager
def commits_refused(session: Session, where: str) -> Iterator[None]:
    def refuse() -> None:
        raise SolidLoopError(
            f"{where} runs inside the transaction that changes the loop, and cannot commit, close "
            "or roll it back. Remove that call: what it writes commits with the change."
        )

    with _replacing(session, refuse, refuse):
        yield


@contextmanager
def commits_as_savepoints(session: Session) -> Iterator[None]:
    """Inside, `commit()` keeps the transaction open, and `rollback()` returns to the last one."""
    savepoint = session.begin_nested()

    def commit() -> None:
        nonlocal savepoint
        savepoint.commit()
        session.expire_all()
        savepoint = session.begin_nested()

    def rollback() -> None:
        nonlocal savepoint
        savepoint.rollback()
        savepoint = session.begin_nested()

    with _replacing(session, commit, rollback):
        yield


@contextmanager
def _replacing(
    session: Session, commit: Callable[[], None], rollback: Callable[[], None]
) -> Iterator[None]:
    methods = dict.fromkeys(["rollback", "close", "reset", "invalidate"], rollback)
    methods["commit"] = commit
    # On the instance, since `db.session` hands out this very object, to the host's code too.
    outer = {name: vars(session)[name] for name in methods if name in vars(session)}
    vars(session).update(methods)
    try:
        yield
    finally:
        for name in methods:
            delattr(session, name)
        vars(session).update(outer)


def _after_begin(
    session: Session, transaction: SessionTransaction, connection: sa.Connection
) -> None:
    if connection not in (known := connections_of(session)):
        session.info[_CONNECTIONS] = [*known, connection]
    if not transaction.nested and (listener := session.info.get(_ON_BEGIN)):
        listener(connection)
