"""Turns a job from the queue into a claim, or into nothing if the job is stale."""

from collections.abc import Callable
from functools import partial

from flask_solidloop.engine.runtime import Runtime, failures
from flask_solidloop.engine.runtime.logs import logger
from flask_solidloop.engine.state import hooks, transitions
from flask_solidloop.engine.state.change import Change, Claim, Claimant
from flask_solidloop.engine.state.commit import commit_change
from flask_solidloop.store.queries import queue
from flask_solidloop.store.queries.loops import LoopLocked
from flask_solidloop.store.queries.queue import NO_ROW, Job
from flask_solidloop.store.queries.rows import CallbackRow, LoopRow, WorkRow
from flask_solidloop.store.states import Reason
from flask_solidloop.store.transactions import is_transient

UNKNOWN_AGENT_SECONDS = 300
"""How long the job of an unknown agent is left to other workers, as in a rolling deploy."""
UNKNOWN_AGENT_RETRY_SECONDS = 2
LOCKED_RETRY_SECONDS = 1.0


def claim_job(
    runtime: Runtime,
    job: Job,
    claimant: Callable[[], Claimant | None],
    announce: Callable[[set[int]], None],
    lock_wait: float,
) -> Claim | None:
    """Consume the job, and claim the loop's next step. If that raises, fail the loop.

    If the loop is locked, put the job back for later, and raise `LoopLocked`.
    """
    errors: list[Exception] = []

    def edit(change: Change, loop: LoopRow | None) -> None:
        change.claimant, change.runs_hooks = claimant(), not errors
        row = loop and change.row(job.kind, loop, job.row_id)
        if not loop or not row or row.job_id != job.id:
            queue.remove(change.writes, job.id)
            if loop and job.row_id == NO_ROW:
                transitions.refresh_message_due_at(change, loop)
            return
        change.schedule(row, None)
        if errors and isinstance(row, CallbackRow):
            hooks.retry_later(change, row, failures.describe(errors[0]))
        elif errors:
            why = failures.describe(errors[0])
            transitions.fail(change, loop, failures.reason_for(errors[0]), why)
        elif loop.agent not in runtime.agents:
            _leave_to_other_workers(change, loop, row)
        elif isinstance(row, CallbackRow):
            change.claim_or_schedule(loop, row)
        else:
            change.to_advance.add(loop.id)  # `advance` finds the row without a job, and claims it.

    def should_retry(error: Exception) -> bool:
        if not is_transient(error):
            logger.error("Its next step cannot be claimed", exc_info=error)
            errors.append(error)
        return len(errors) < 2

    commit = partial(
        commit_change, should_retry=should_retry, announce=announce, lock_wait=lock_wait
    )
    with runtime.fresh_session() as session:
        try:
            return commit(runtime, job.loop_id, edit)
        except LoopLocked:
            queue.postpone_family(session.connection(), job, LOCKED_RETRY_SECONDS)
            session.commit()
            raise


def _leave_to_other_workers(change: Change, loop: LoopRow, row: WorkRow) -> None:
    why = (
        f"No worker knows the agent {loop.agent!r}. Register it with @solidloop.agent, or if its "
        f"class was renamed, give that name = {loop.agent!r}. Then resume the loop."
    )
    if isinstance(row, CallbackRow):
        return hooks.retry_later(change, row, why)
    loop.unknown_since = loop.unknown_since or change.now
    if change.after(-UNKNOWN_AGENT_SECONDS) < loop.unknown_since:
        change.schedule(row, change.after(UNKNOWN_AGENT_RETRY_SECONDS))
    elif loop.status.is_live or row is loop:
        transitions.fail(change, loop, Reason.UNKNOWN_AGENT, why)
    else:
        change.to_advance.add(loop.id)
    return None
