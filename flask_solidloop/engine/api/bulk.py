"""Applies one control to many loops, each in a short transaction of its own."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from flask_solidloop.engine.runtime import Runtime
from flask_solidloop.engine.runtime.logs import about_loop
from flask_solidloop.engine.state.change import Change
from flask_solidloop.engine.state.commit import commit_change, never_retry
from flask_solidloop.store.queries import selection
from flask_solidloop.store.queries.loops import LoopLocked
from flask_solidloop.store.queries.rows import LoopRow
from flask_solidloop.store.transactions import is_conflict, is_transient

LOCK_TRIES = 4
SECONDS_BETWEEN_TRIES = 0.5

LoopControl = Callable[[Change, LoopRow], None]


class Result(Enum):
    DONE = auto()
    NO_LONGER_MATCHES = auto()
    LOCKED = auto()
    REFUSED = auto()


@dataclass(frozen=True, slots=True)
class Attempt:
    loop_id: int
    result: Result
    why: str = ""


def apply_to_each(
    runtime: Runtime, control: LoopControl, condition: selection.Condition, ids: Sequence[int]
) -> Iterator[Attempt]:
    """Yield each loop's last attempt. A locked loop is not waited for, but tried again later."""
    for tries_left in reversed(range(LOCK_TRIES)):
        locked = []
        for loop_id in ids:
            attempt = _apply(runtime, control, condition, loop_id)
            if attempt.result is Result.LOCKED and tries_left:
                locked.append(loop_id)
            else:
                yield attempt
        if not (ids := locked):
            return
        time.sleep(SECONDS_BETWEEN_TRIES)


def _apply(
    runtime: Runtime, control: LoopControl, condition: selection.Condition, loop_id: int
) -> Attempt:
    result = Result.NO_LONGER_MATCHES

    def edit(change: Change, loop: LoopRow | None) -> None:
        nonlocal result
        if loop and selection.matches(change.connection, condition, loop_id):
            control(change, loop)
            result = Result.DONE

    try:
        with about_loop(loop_id), runtime.fresh_session():
            commit_change(runtime, loop_id, edit, should_retry=never_retry, lock_wait=0)
    except Exception as error:
        if isinstance(error, LoopLocked) or is_conflict(error):
            return Attempt(loop_id, Result.LOCKED, "Another transaction keeps it locked.")
        if is_transient(error):
            raise  # The database is down, so the rest would fail too.
        return Attempt(loop_id, Result.REFUSED, str(error) or type(error).__name__)
    return Attempt(loop_id, result)
