"""Answers a job: claims the step that it rang for, and runs it and those handed on after it."""

import logging
import time
from functools import partial
from itertools import count
from typing import Any

from flask_solidloop.engine.runtime import NO_ROW, Job, JobKind, failures
from flask_solidloop.engine.runtime.logs import about_loop
from flask_solidloop.engine.state import transitions
from flask_solidloop.engine.state.change import Change, Claim
from flask_solidloop.engine.state.commit import commit
from flask_solidloop.engine.steps.base import Step
from flask_solidloop.engine.steps.hook_step import HookStep, try_again
from flask_solidloop.engine.steps.shift import Shift
from flask_solidloop.engine.steps.spans import traced
from flask_solidloop.engine.steps.tool.step import ToolStep
from flask_solidloop.engine.steps.turn.step import TurnStep
from flask_solidloop.store.queries import queue
from flask_solidloop.store.queries.callbacks import CallbackRow
from flask_solidloop.store.queries.calls import CallRow
from flask_solidloop.store.queries.loops import LoopRow
from flask_solidloop.store.queries.rows import WorkRow
from flask_solidloop.store.states import Reason
from flask_solidloop.store.transactions import is_waited_out

logger = logging.getLogger("flask_solidloop")

PATIENCE_SECONDS = 300
"""How long the job of an unknown agent is left to other workers, as in a rolling deploy."""
LOOK_AGAIN_SECONDS = 2

_STEPS: dict[type[WorkRow], type[Step[Any]]] = {
    LoopRow: TurnStep,
    CallRow: ToolStep,
    CallbackRow: HookStep,
}


def perform(shift: Shift, job: Job) -> None:
    takes = partial(shift.takes, since=time.monotonic())
    with about_loop(job.loop_id), shift.in_line():
        claim = pick_up(shift, job)
    while claim:
        step = step_for(shift, claim)
        with about_loop(claim.loop.id), traced(step):
            claim = step.run(takes)
        step.release()


def step_for(shift: Shift, claim: Claim) -> Step[Any]:
    return _STEPS[type(claim.work)](shift, claim)


def pick_up(shift: Shift, job: Job) -> Claim | None:
    fault = None
    for attempt in count():
        with shift.runtime.fresh_session():
            try:
                change = Change(shift.runtime, frozenset() if shift.ending else shift.queues)
                change.runs_hooks = fault is None
                _answer(change, job, fault)
                claim = commit(change)
            except Exception as error:
                if is_waited_out(error, attempt):
                    continue
                if fault:
                    raise
                logger.exception("Its next step cannot be claimed")
                fault = error
            else:
                shift.broadcast.announce(change.saved)
                return claim
    raise AssertionError


def rung_row(change: Change, kind: JobKind, loop: LoopRow, row_id: int) -> WorkRow | None:
    if kind is JobKind.TOOL_CALL:
        return change.open_call(loop, row_id)
    return change.callback(row_id) if kind is JobKind.HOOK else loop


def _answer(change: Change, job: Job, fault: Exception | None) -> None:
    loop = change.lock(job.loop_id)
    work = loop and rung_row(change, job.kind, loop, job.row_id)
    if loop is None or work is None or work.job_id != job.id:
        if loop and job.row_id == NO_ROW:
            transitions.note_pending(change, loop)
        return queue.remove(change.connection, job.id)
    change.ring(work, None)
    if fault:
        transitions.fail(change, loop, failures.reason_for(fault), failures.describe(fault))
    elif loop.agent not in change.runtime.agents:
        _leave_to_others(change, loop, work)
    elif isinstance(work, CallbackRow):
        change.claim(loop, work)
    else:
        change.touched.add(loop.id)
    return None


def _leave_to_others(change: Change, loop: LoopRow, work: WorkRow) -> None:
    why = (
        f"No worker knows the agent {loop.agent!r}. Register it with @solidloop.agent, or if its "
        f"class was renamed, give that name = {loop.agent!r}. Then resume the loop."
    )
    if isinstance(work, CallbackRow):
        return try_again(change, work, why)
    loop.unknown_since = loop.unknown_since or change.now
    if change.after(-PATIENCE_SECONDS) < loop.unknown_since:
        change.ring(work, change.after(LOOK_AGAIN_SECONDS))
    elif loop.status.is_live or work is loop:
        transitions.fail(change, loop, Reason.UNKNOWN_AGENT, why)
    else:
        change.touched.add(loop.id)
    return None
