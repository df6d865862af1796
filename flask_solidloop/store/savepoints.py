"""Lets an `atomic=True` tool call `commit()` without committing."""

from collections.abc import Iterator
from contextlib import contextmanager

from sqlalchemy.orm import Session


@contextmanager
def commits_as_savepoints(session: Session) -> Iterator[None]:
    """Inside, `commit()` and `rollback()` act on a savepoint, and the transaction stays open.

    The caller's own commit or rollback then settles all of it.
    """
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

    # On the instance, since `db.session` hands out this very object, to the host's code too.
    vars(session).update(commit=commit, rollback=rollback)
    try:
        yield
    finally:
        del vars(session)["commit"], vars(session)["rollback"]
