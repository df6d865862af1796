"""Applies the admin's actions on many loops. Workers do it, so it outlasts a tab and a deploy."""

from dataclasses import dataclass
from datetime import timedelta
from threading import Event

import sqlalchemy as sa

from flask_solidloop.content import storable
from flask_solidloop.engine.api.bulk import LoopControl, apply_to_each
from flask_solidloop.engine.runtime import Runtime
from flask_solidloop.engine.runtime.logs import logger
from flask_solidloop.engine.state import controls
from flask_solidloop.engine.state.change import Change
from flask_solidloop.engine.steps.commit_semaphore import CommitSemaphore
from flask_solidloop.store.queries import actions, loops
from flask_solidloop.store.queries.rows import LoopRow
from flask_solidloop.store.queries.selection import Condition
from flask_solidloop.store.states import LoopStatus

BATCH = 50
IDLE_SECONDS = 2
MAX_NAMED = 20
LONGEST_REFUSAL = 500

_loop = loops.table.c
_IS_LIVE = _loop.status.in_([status for status in LoopStatus if status.is_live])
_HAS_HALTED = (_loop.status == LoopStatus.PAUSED) | (
    (_loop.status == LoopStatus.FAILED) & _loop.parent_id.is_(None)
)


@dataclass(frozen=True)
class Verb:
    control: LoopControl
    past: str
    applies: Condition


VERBS = {
    "resume": Verb(controls.resume, "resumed", _HAS_HALTED & ~_loop.frozen),
    "pause": Verb(controls.pause, "paused", _IS_LIVE),
    "stop": Verb(controls.stop, "stopped", (_IS_LIVE | _HAS_HALTED) & ~_loop.frozen),
}


def apply_next_batch(runtime: Runtime) -> bool:
    """Returns whether there was one. If this worker dies, another takes it after a lease."""
    engine = runtime.engine.execution_options(isolation_level="READ COMMITTED")
    with engine.begin() as connection:
        lease = timedelta(seconds=runtime.settings.lease_seconds)
        if not (taken := actions.take_batch(connection, BATCH, lease)):
            return False
    verb = VERBS[taken.verb]

    def control(change: Change, loop: LoopRow) -> None:
        verb.control(change, loop)
        actions.record(change.connection, loop.id, taken.by, f"{verb.past} it", taken.id)

    # The record keeps a batch that is taken twice from resuming a loop that has failed again.
    condition = (
        verb.applies & _is_as_listed(taken.filters) & ~actions.was_applied(taken.id, _loop.id)
    )
    refused = [each for each in apply_to_each(runtime, control, condition, taken.batch) if each.why]
    named = {
        str(each.loop_id): storable(each.why[:LONGEST_REFUSAL])
        for each in refused[: MAX_NAMED - len(taken.refusals)]
    }
    with engine.begin() as connection:
        actions.finish_batch(connection, taken, len(refused), taken.refusals | named)
    return True


def _is_as_listed(filters: dict[str, str]) -> Condition:
    """The filters that may have ceased to hold. A live loop moves among the live statuses."""
    conditions = [_loop.reason == filters["reason"]] if "reason" in filters else []
    if status := filters.get("status"):
        conditions.append(_IS_LIVE if LoopStatus(status).is_live else _loop.status == status)
    return sa.and_(sa.true(), *conditions)


def keep_applying(runtime: Runtime, semaphore: CommitSemaphore, stopped: Event) -> None:
    """The body of a worker's thread."""
    pause = 0.0
    while not stopped.wait(pause):
        try:
            with semaphore.slot():
                pause = 0 if apply_next_batch(runtime) else IDLE_SECONDS
        except sa.exc.SQLAlchemyError as error:
            logger.debug("Actions on many loops have to wait: %s", error.__cause__ or error)
            pause = IDLE_SECONDS
