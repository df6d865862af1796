"""The database role of a transaction, which the host's code may change with `SET LOCAL ROLE`."""

from collections.abc import Iterator
from contextlib import contextmanager

import sqlalchemy as sa

from flask_solidloop.store.queries.compiled import Compiled

LOGIN_ROLE = "none"
"""What PostgreSQL calls the role while none has been set."""

_CURRENT = Compiled(sa.select(sa.func.current_setting("role")))
_SET = Compiled(sa.select(sa.func.set_config("role", sa.bindparam("role"), True)))


def current(connection: sa.Connection) -> str:
    return str(_CURRENT.first_value(connection, {}))


def set_local(connection: sa.Connection, role: str) -> None:
    _SET.run(connection, {"role": role})


@contextmanager
def restored_afterwards(connection: sa.Connection) -> Iterator[None]:
    """Not after an exception, which the caller answers with a rollback."""
    role = current(connection)
    yield
    set_local(connection, role)
