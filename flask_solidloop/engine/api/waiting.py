"""`loop.wait()` and `loop.stream()`, which block until a loop is at rest."""

import time
from collections.abc import Iterator
from itertools import chain, count

from flask_solidloop.engine.runtime import Runtime
from flask_solidloop.engine.state.held_controls import held_controls_for
from flask_solidloop.engine.streaming.follow import follow
from flask_solidloop.engine.streaming.viewer import Viewer, topics
from flask_solidloop.errors import InvalidTransition
from flask_solidloop.store.host_session import has_written
from flask_solidloop.store.models import Loop
from flask_solidloop.store.models.base import id_of
from flask_solidloop.store.queries import loops
from flask_solidloop.store.states import is_at_rest
from flask_solidloop.store.transactions import is_transient
from flask_solidloop.update import Update

LONGEST_PAUSE = 0.25


def _end_transaction(runtime: Runtime, loop: Loop, verb: str) -> None:
    """End the caller's transaction, and refuse to block if the caller itself holds the loop up."""
    session = runtime.db.session()
    if held_controls_for(loop) is not None:
        raise InvalidTransition(
            f"Loop {id_of(loop)} cannot {verb}() for itself, or for its family."
        )
    if has_written(session):
        raise InvalidTransition(
            "The transaction has changes that no worker can see. Call db.session.commit() "
            f"before {verb}()."
        )
    session.rollback()


def wait(runtime: Runtime, loop: Loop, timeout: float | None) -> None:
    session, loop_id = runtime.db.session(), id_of(loop)
    _end_transaction(runtime, loop, "wait")
    started = time.monotonic()
    for attempt in count():
        if _is_at_rest(runtime, loop_id):
            return session.expire_all()
        left = float("inf") if timeout is None else started + timeout - time.monotonic()
        if left <= 0:
            raise TimeoutError(
                f"Loop {loop_id} is still at work after {timeout} s. Is `flask solidloop worker` "
                "running?"
            )
        time.sleep(min(0.01 * (1 + attempt), LONGEST_PAUSE, left))
    return None


def stream(runtime: Runtime, loop: Loop, include: tuple[str, ...]) -> Iterator[Update]:
    viewer, session = Viewer(id_of(loop), topics(include)), runtime.db.session()
    _end_transaction(runtime, loop, "stream")

    def updates() -> Iterator[Update]:
        yield from chain.from_iterable(follow(runtime, viewer))
        if loop in session:
            session.expire(loop)

    return updates()


def _is_at_rest(runtime: Runtime, loop_id: int) -> bool:
    try:
        # It commits, since at a rollback psycopg drops its prepared statements.
        with runtime.engine.begin() as connection:
            status = loops.status_of(connection, loop_id)
    except Exception as error:
        if is_transient(error):
            return False
        raise
    if status is None:
        raise InvalidTransition(f"Loop {loop_id} was deleted, or its start was rolled back.")
    return is_at_rest(*status)
