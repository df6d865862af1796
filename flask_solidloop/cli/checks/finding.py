"""What a check reports, and how it reaches the database."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import StrEnum

import sqlalchemy as sa

from flask_solidloop.engine.runtime import Runtime

TIMEOUT_SECONDS = 5
"""For a connection, and for each statement. A health check has to answer."""


class Status(StrEnum):
    OK = "ok"
    WARNING = "warning"
    """Loops run, but slower or less well than they could."""
    FAULT = "fault"
    SKIPPED = "skipped"


@dataclass(frozen=True)
class Finding:
    status: Status
    message: str
    fix: str | None = None


def ok(message: str) -> Finding:
    return Finding(Status.OK, message)


def warning(message: str, fix: str) -> Finding:
    return Finding(Status.WARNING, message, fix)


def fault(message: str, fix: str) -> Finding:
    return Finding(Status.FAULT, message, fix)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


@contextmanager
def timed_connection(runtime: Runtime) -> Iterator[sa.Connection]:
    """A connection from the app's pool, whose statements time out so that a check cannot hang."""
    with runtime.engine.connect().execution_options(isolation_level="READ COMMITTED") as connection:
        connection.exec_driver_sql(f"SET LOCAL statement_timeout = '{TIMEOUT_SECONDS}s'")
        yield connection


@contextmanager
def side_connection(runtime: Runtime, *, direct: bool = False) -> Iterator[sa.Connection]:
    with runtime.side_engine(direct=direct) as engine, engine.connect() as connection:
        yield connection
