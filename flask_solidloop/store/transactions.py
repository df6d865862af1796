"""What we ask of a transaction, and what its errors mean."""

import logging
import os
import random
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, cast

import psycopg
import sqlalchemy as sa
from sqlalchemy.orm import Session

from flask_solidloop.errors import SolidLoopError
from flask_solidloop.store.models import Base

logger = logging.getLogger("flask_solidloop")

# Connection lost; serialization failure or deadlock; out of connections, memory or disk; shutdown;
# an idle transaction ended; a lock timeout; a primary that has become a standby.
_PASSING_STATES = ("08", "40", "53", "57P", "25P03", "55P03", "25006")


def is_passing(error: BaseException | None) -> bool:
    """Whether the fault is the database's own, so that the same work may succeed later."""
    while error is not None:
        if isinstance(error, sa.exc.TimeoutError):
            return True
        if isinstance(error, psycopg.Error):
            lost = isinstance(error, psycopg.OperationalError)
            return error.sqlstate.startswith(_PASSING_STATES) if error.sqlstate else lost
        error = error.__cause__
    return False


def is_waited_out(error: BaseException, attempt: int) -> bool:
    """Sleeps before the next attempt, if the error is passing."""
    if not is_passing(error):
        return False
    if attempt % 30 == 0:
        logger.warning(
            "The database is in trouble, and is tried again: %s", error.__cause__ or error
        )
    time.sleep(min(0.05 * 2 ** min(attempt, 5), 1) * random.uniform(0.5, 1))
    return True


def holder_of(error: sa.exc.DBAPIError) -> str:
    """The table whose constraint refused a delete."""
    return cast(psycopg.Error, error.orig).diag.table_name or "another table"


@contextmanager
def deleting(connection: sa.Connection, what: str) -> Iterator[None]:
    """A savepoint, so that the caller's own work outlasts a refusal or a deadlock."""
    try:
        with connection.begin_nested():
            yield
    except sa.exc.IntegrityError as error:
        raise SolidLoopError(
            f"Nothing was deleted: a row of {holder_of(error)} refers to {what}. Delete that row "
            'first, or declare its foreign key with ondelete="SET NULL" or "CASCADE".'
        ) from error


def sever(connection: sa.Connection) -> None:
    """Ends another thread's connection, and so its locks. It works through PgBouncer too."""
    with suppress(sa.exc.SQLAlchemyError, psycopg.Error, OSError):
        driver = cast("psycopg.Connection[Any]", connection.connection.dbapi_connection)
        with socket.socket(fileno=os.dup(driver.fileno())) as line:
            try:
                driver.cancel_safe(timeout=2)  # The server reads no socket while a statement runs.
            finally:
                line.shutdown(socket.SHUT_RDWR)


def has_written(session: Session) -> bool:
    """Whether a rollback would lose anything."""
    session.flush()
    if not session.in_transaction():
        return False
    return session.scalar(sa.select(sa.func.pg_current_xact_id_if_assigned())) is not None


def commit_keeping_rows(session: Session) -> None:
    """Gives the connection back. Rows stay loaded, so that reading one does not take it again."""
    expires, session.expire_on_commit = session.expire_on_commit, False
    try:
        session.commit()
    finally:
        session.expire_on_commit = expires


def expire_ours(session: Session) -> None:
    """The engine writes past the ORM, which has to read our rows again afterwards."""
    session.flush()
    for row in list(session.identity_map.values()):
        if isinstance(row, Base):
            session.expire(row)


@contextmanager
def commits_refused(session: Session, where: str) -> Iterator[None]:
    def refuse() -> None:
        raise SolidLoopError(
            f"{where} runs inside the transaction that changes the loop, and cannot commit or "
            "roll it back. Remove that call: what it writes commits with the change."
        )

    with _replacing(session, commit=refuse, rollback=refuse):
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

    with _replacing(session, commit=commit, rollback=rollback):
        yield


@contextmanager
def _replacing(session: Session, **methods: Callable[[], None]) -> Iterator[None]:
    # On the instance, since `db.session` hands out this very object, to the host's code too.
    outer = {name: vars(session)[name] for name in methods if name in vars(session)}
    vars(session).update(methods)
    try:
        yield
    finally:
        for name in methods:
            delattr(session, name)
        vars(session).update(outer)
