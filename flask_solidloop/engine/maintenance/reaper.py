"""Repairs what dead workers and lost jobs leave behind."""

import logging
from uuid import UUID

from flask_solidloop.engine.runtime import JobKind, Runtime
from flask_solidloop.engine.runtime.logs import about_loop
from flask_solidloop.engine.state import call_transitions, transitions
from flask_solidloop.engine.state.change import Change
from flask_solidloop.engine.state.commit import join
from flask_solidloop.engine.steps import hook_step
from flask_solidloop.engine.steps.executor import rung_row
from flask_solidloop.mcp.results import error_result
from flask_solidloop.store.queries import leases, live, orphans
from flask_solidloop.store.queries.calls import CallRow
from flask_solidloop.store.queries.loops import LoopRow
from flask_solidloop.store.queries.orphans import Kind, Orphan
from flask_solidloop.store.states import Reason
from flask_solidloop.store.transactions import is_conflict, is_transient

logger = logging.getLogger("flask_solidloop")

WORKER_LOST = "Its worker stopped renewing the lease."

_LOST_JOBS = {
    Kind.LOST_TURN_JOB: JobKind.TURN,
    Kind.LOST_TOOL_JOB: JobKind.TOOL_CALL,
    Kind.LOST_HOOK_JOB: JobKind.HOOK,
}


def reap(runtime: Runtime, worker_id: UUID | None = None) -> list[Orphan]:
    """Returns what it repaired."""
    limits = runtime.settings.lease_seconds, runtime.settings.requeue_after
    with runtime.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        runtime.require_schema(connection)
        found = orphans.find(connection, *limits)
        live.sweep(connection)
        leases.note_reap(connection, worker_id)
    return [each for each in found if _repair(runtime, each, limits)]


def _repair(runtime: Runtime, found: Orphan, limits: tuple[float, float]) -> bool:
    with about_loop(found.loop_id), runtime.fresh_session() as session:
        try:
            change = Change(runtime)
            loop = change.lock(found.loop_id, skip_locked=True)
            if loop is None or not orphans.remains(change.connection, found, *limits):
                return False
            _mend(change, loop, found)
            change.touched.add(loop.id)
            join(change)
            session.commit()
        except Exception as error:
            if is_transient(error) and not is_conflict(error):
                raise
            logger.exception("Could not repair %s", found.kind)  # The others still get their turn.
            return False
        logger.warning("Repaired %s", found.kind)
    return True


def _mend(change: Change, loop: LoopRow, found: Orphan) -> None:
    if found.kind is Kind.EXPIRED_TURN:
        _reclaim_turn(change, loop)
    elif found.kind is Kind.EXPIRED_TOOL and (call := change.open_call(loop, found.row_id)):
        _reclaim_call(change, loop, call)
    elif found.kind is Kind.EXPIRED_HOOK and (hook := change.callback(found.row_id)):
        hook_step.try_again(change, hook, WORKER_LOST)
    elif found.kind is Kind.LEFTOVER_DRAFT:
        transitions.fail_draft(change, found.row_id, "No turn was writing it any more.")
    elif (job := _LOST_JOBS.get(found.kind)) and (row := rung_row(change, job, loop, found.row_id)):
        change.ring(row, None)
        change.ring(row, change.now)
    for each in change.lineage(loop):  # The dead step may have committed a message.
        transitions.note_pending(change, each)


def _reclaim_turn(change: Change, loop: LoopRow) -> None:
    transitions.abandon_turn(change, loop, WORKER_LOST)
    loop.reclaims += 1
    if loop.reclaims >= change.runtime.settings.max_reclaims:
        why = f"A worker died in this turn {loop.reclaims} times."
        transitions.fail(change, loop, Reason.CRASHED, why)


def _reclaim_call(change: Change, loop: LoopRow, call: CallRow) -> None:
    call.reclaims += 1
    call_transitions.put_back(change, call)
    if call.settlement:  # Only the middleware was running.
        call.attempts -= 1
    else:
        call.error = WORKER_LOST
        call_transitions.note_interruption(change, call)
    if call.reclaims >= change.runtime.settings.max_reclaims:
        call.error = f"A worker died in the call of {call.name} {call.reclaims} times."
        if not call.settlement:
            told = f"The call crashed its worker each time. {call_transitions.OUTCOME_UNKNOWN}"
            call_transitions.settle(change, call, error_result(told))
        transitions.fail(change, loop, Reason.CRASHED, call.error)
