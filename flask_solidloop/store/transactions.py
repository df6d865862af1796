"""Classifies database errors, and ends a transaction that another thread holds open."""

import logging
import os
import random
import re
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, cast

import psycopg
import sqlalchemy as sa
from psycopg.errors import ReadOnlySqlTransaction

from flask_solidloop.errors import SolidLoopError

logger = logging.getLogger("flask_solidloop")

# A serialization failure or a deadlock; a lock timeout.
_CONFLICTS = ("40", "55P03")
# A lost connection; no connections, memory or disk left; a shutdown; a transaction that was ended
# for its age; a primary that has become a standby.
_OUTAGES = ("08", "53", "57P", "25P03", "25P04", "25006")
_OUR_TABLE = re.compile(r"\b(solid_loop|dramatiq)\.")


def is_transient(error: BaseException | None) -> bool:
    """Whether the fault is the database's own, so that the same work may succeed later."""
    return (_state_of(error) or "").startswith(_CONFLICTS + _OUTAGES)


def is_conflict(error: BaseException) -> bool:
    """Whether it only came from other transactions being in the way."""
    return (_state_of(error) or "").startswith(_CONFLICTS)


def _state_of(error: BaseException | None) -> str | None:
    statement = ""
    while error is not None:
        statement = getattr(error, "statement", None) or statement
        if isinstance(error, ReadOnlySqlTransaction) and not _OUR_TABLE.search(statement):
            return None  # The host wrote to a replica, or in a transaction that it made read-only.
        if isinstance(error, sa.exc.TimeoutError):
            return "55P03"
        if isinstance(error, psycopg.Error):
            return error.sqlstate or ("08" if isinstance(error, psycopg.OperationalError) else None)
        error = error.__cause__
    return None


def sleep_before_retry(error: BaseException, attempt: int) -> None:
    """Back off for up to a second after a transient error, and now and then log it."""
    if attempt % 30 == 0:
        logger.warning(
            "The database is in trouble, and is tried again: %s", error.__cause__ or error
        )
    time.sleep(min(0.05 * 2 ** min(attempt, 5), 1) * random.uniform(0.5, 1))


def driver_of(connection: sa.Connection) -> psycopg.Connection[Any]:
    """The psycopg connection under SQLAlchemy's."""
    return cast("psycopg.Connection[Any]", connection.connection.dbapi_connection)


def disable_timeouts(connection: sa.Connection) -> None:
    """Let the rest of this transaction wait for locks, whatever limits the host has set."""
    connection.exec_driver_sql("SET LOCAL lock_timeout = 0")
    connection.exec_driver_sql("SET LOCAL statement_timeout = 0")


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


def terminate(connection: sa.Connection) -> None:
    """End another thread's connection, and so its locks. It works through PgBouncer too."""
    with suppress(sa.exc.SQLAlchemyError, psycopg.Error):
        driver = driver_of(connection)
        connection.detach()  # Or its thread might return it to the pool, and another take it.
        try:
            driver.cancel_safe(timeout=2)  # The server reads no socket while a statement runs.
        finally:
            shut_down_socket(driver)


def shut_down_socket(driver: psycopg.Connection[Any]) -> None:
    """Make whoever uses this connection, on any thread, get an error at once."""
    with suppress(psycopg.Error, OSError), socket.socket(fileno=os.dup(driver.fileno())) as twin:
        twin.shutdown(socket.SHUT_RDWR)
