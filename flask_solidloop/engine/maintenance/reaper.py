"""Repairs what dead workers and lost jobs leave behind."""

from threading import Event
from uuid import UUID

from flask_solidloop.engine.maintenance.heartbeat import Heartbeat
from flask_solidloop.engine.runtime import Runtime
from flask_solidloop.engine.runtime.logs import about_loop, logger
from flask_solidloop.engine.state import call_transitions, hooks, suspects, transitions
from flask_solidloop.engine.state.change import Change
from flask_solidloop.engine.state.commit import commit_change, never_retry
from flask_solidloop.engine.steps.commit_semaphore import CommitSemaphore
from flask_solidloop.mcp.results import error_result
from flask_solidloop.store.queries import health, leases, live, orphans
from flask_solidloop.store.queries.loops import LoopLocked
from flask_solidloop.store.queries.orphans import Orphan, Problem
from flask_solidloop.store.queries.rows import WORKER_LOST, CallbackRow, CallRow, LoopRow, WorkRow
from flask_solidloop.store.states import Reason
from flask_solidloop.store.transactions import is_conflict, is_transient


def reap(runtime: Runtime, worker_id: UUID | None = None) -> list[Orphan]:
    """Make one pass, and return what it repaired."""
    limits = runtime.settings.lease_seconds, runtime.settings.requeue_after
    with runtime.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        runtime.require_schema(connection)
        found = orphans.find(connection, *limits)
        live.sweep(connection)
        leases.note_reaper_pass(connection, worker_id)
    return [orphan for orphan in found if _lock_and_repair(runtime, orphan, limits)]


def keep_reaping(
    runtime: Runtime, semaphore: CommitSemaphore, heartbeat: Heartbeat, stopped: Event
) -> None:
    """The body of a worker's reaper thread."""
    interval = runtime.settings.reap_interval
    while interval and not stopped.is_set():
        is_urgent = heartbeat.reap_now.wait(interval)
        heartbeat.reap_now.clear()
        # If this worker has lost the database, so may the others: they get a lease to renew.
        if heartbeat.is_healthy and not stopped.is_set():
            try:
                with semaphore.slot():
                    if is_urgent or not _has_run_within(runtime, interval / 2):
                        reap(runtime, heartbeat.worker_id)
            except Exception as error:
                logger.warning("The reaper has to wait: %s", error.__cause__ or error)


def _has_run_within(runtime: Runtime, seconds: float) -> bool:
    """One pass serves the whole fleet, so more workers need make no more of them."""
    with runtime.engine.begin() as connection:
        age = health.seconds_since_reap(connection)
    return age is not None and 0 <= age < seconds


def _lock_and_repair(runtime: Runtime, orphan: Orphan, limits: tuple[float, float]) -> bool:
    was_repaired = False

    def edit(change: Change, loop: LoopRow | None) -> None:
        nonlocal was_repaired
        if loop and orphans.is_still_orphaned(change.connection, orphan, *limits):
            _repair(change, loop, orphan)
            was_repaired = True

    with about_loop(orphan.loop_id), runtime.fresh_session():
        try:
            commit_change(runtime, orphan.loop_id, edit, should_retry=never_retry, lock_wait=0)
        except LoopLocked:
            return False
        except Exception as error:
            if is_transient(error) and not is_conflict(error):
                raise
            logger.exception("Could not repair %s", orphan.description)
            return False
        if was_repaired:
            logger.warning("Repaired %s", orphan.description)
    return was_repaired


def _repair(change: Change, loop: LoopRow, orphan: Orphan) -> None:
    row = orphan.job_kind and change.row(orphan.job_kind, loop, orphan.row_id)
    match orphan.problem, row:
        case Problem.EXPIRED_CLAIM, LoopRow():
            _reclaim_turn(change, loop)
        case Problem.EXPIRED_CLAIM, CallRow() as call:
            _reclaim_call(change, loop, call)
        case Problem.EXPIRED_CLAIM, CallbackRow() as callback:
            hooks.retry_later(change, callback, WORKER_LOST)
        case Problem.LOST_JOB, WorkRow() as waiting:
            change.schedule(waiting, None)
            change.schedule(waiting, change.now)
        case Problem.LEFTOVER_DRAFT, _:
            transitions.fail_draft(change, orphan.row_id, "No turn was writing it any more.")
    # Advancing the loop and its ancestors repairs a stalled loop and a missed message.
    for each in change.lineage(loop):  # A dead step may have committed a message to any.
        transitions.refresh_message_due_at(change, each)


def _reclaim_turn(change: Change, loop: LoopRow) -> None:
    transitions.abandon_turn(change, loop, WORKER_LOST)
    loop.reclaims += 1
    loop.not_before = change.after(suspects.delay_after_death(loop))
    if suspects.tries_left(loop, change.runtime.settings) <= 0:
        why = f"A worker died in this turn {loop.reclaims} times."
        transitions.fail(change, loop, Reason.CRASHED, why)


def _reclaim_call(change: Change, loop: LoopRow, call: CallRow) -> None:
    call.reclaims += 1
    call_transitions.make_pending(change, call, after=suspects.delay_after_death(call))
    if call.settlement:  # Only the middleware was running.
        call.attempts -= 1
    else:
        call.error = WORKER_LOST
        call_transitions.note_interruption(change, call)
    if suspects.tries_left(call, change.runtime.settings) > 0:
        return
    call.error = f"A worker died in the call of {call.name} {call.reclaims} times."
    call.reclaims = 0
    if call.settlement:  # The middleware keeps crashing, and must not be skipped.
        transitions.fail(change, loop, Reason.CRASHED, call.error)
    else:
        logger.error("%s The model is told so.", call.error)
        told = f"The call crashed its worker each time. {call_transitions.OUTCOME_UNKNOWN}"
        call_transitions.settle(change, call, error_result(told))
