"""What an attempt at a call comes to, when that is not simply a result."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from flask_solidloop.agent import Delegation
from flask_solidloop.engine import call_transitions, faults, starts, transitions
from flask_solidloop.engine.agent_settings import setting
from flask_solidloop.engine.call_transitions import OUTCOME_UNKNOWN
from flask_solidloop.engine.change import Change
from flask_solidloop.engine.step import Outcome
from flask_solidloop.errors import Pause, Postpone, ToolError
from flask_solidloop.mcp.faults import McpError, McpInterrupted, McpTimeout, McpUnavailable
from flask_solidloop.store.calls import CallRow
from flask_solidloop.store.states import CallStatus, Reason
from flask_solidloop.store.transactions import is_passing

if TYPE_CHECKING:
    from flask_solidloop.engine.tool_step import ToolStep

MOST_INTERRUPTIONS = 10
DEEPEST_CHILD = 5
LONGEST_WAIT = 300


def of_error(step: ToolStep, error: BaseException) -> Outcome[CallRow]:
    """The tool's writes have been rolled back by now."""
    call, details = step.row, faults.describe(error)
    # A tool's own client may raise these too, after the tool has had other effects.
    is_remote = step.has_begun and step.target.server._kind != "in_process"
    match error:
        case ToolError():
            earlier = f" An earlier attempt was interrupted. {OUTCOME_UNKNOWN}"
            return _failing(str(error) + (earlier if call.in_doubt and not step.has_begun else ""))
        case Postpone():
            return putting_back(step, details, error.seconds, harmless=error is step.tool_error)
        case Pause():
            return then_pausing(
                putting_back(step, details, harmless=error is step.tool_error), error.why
            )
        case McpTimeout() if is_remote:
            return timed_out(step)
        case McpUnavailable() if is_remote:
            if call.failures >= setting(step.agent, "max_retries"):
                unknown = f" {OUTCOME_UNKNOWN}" if call.in_doubt else ""
                return _failing(f"The tool's server cannot be reached.{unknown}", details)
            seconds = min(faults.back_off(call.failures, error.retry_after), LONGEST_WAIT)
            return _counted(putting_back(step, details, seconds, harmless=True))
        case McpError() if is_remote:
            return _failing(details)
        case _ if is_passing(error) or (is_remote and isinstance(error, McpInterrupted)):
            if not step.has_begun:
                return putting_back(step, details, 1)
            if call.failures >= MOST_INTERRUPTIONS or step.if_interrupted != "retry":
                return in_doubt(step, "The call was interrupted.", details)
            return _counted(putting_back(step, details, faults.back_off(call.failures - 3)))
        case _ if step.if_interrupted == "ask":
            return in_doubt(step, "", details)
    return _failing(f"{call.name} failed with {type(error).__name__}.", details)


def timed_out(step: ToolStep) -> Outcome[CallRow]:
    what = f"The call timed out after {step.policy.timeout:g} s."
    return in_doubt(step, what, what)


def in_doubt(step: ToolStep, what: str, details: str | None = None) -> Outcome[CallRow]:
    """It is not run again unasked: a person settles it, or the model is told."""
    if step.if_interrupted == "ask":
        outcome = parking(step, CallStatus.INTERRUPTED)
    else:
        outcome = _unless_begun(step, _failing(f"{what} {OUTCOME_UNKNOWN}"))
    return _noting(details, outcome)


def parking(step: ToolStep, status: CallStatus, timeout: float | None = None) -> Outcome[CallRow]:
    def park(change: Change, call: CallRow) -> None:
        call_transitions.park(change, call, status)
        call.expires_at = None if timeout is None else change.after(timeout)

    return _unless_begun(step, park)


def delegating(step: ToolStep, delegation: Delegation) -> Outcome[CallRow]:
    if len(step.loop.ancestors) >= DEEPEST_CHILD:
        return _failing(f"Agents are nested {DEEPEST_CHILD} deep already. Do this task yourself.")
    starts.require_registered(step.runtime, delegation.agent)

    def delegate(change: Change, call: CallRow) -> None:
        parent = change.loops[call.loop_id]
        call.child_id = starts.start_child(change, parent, delegation.agent, delegation.task).id
        call_transitions.park(change, call, CallStatus.DELEGATED)

    return delegate


def putting_back(
    step: ToolStep, why: str, seconds: float = 0, *, harmless: bool = False
) -> Outcome[CallRow]:
    """It is to run later. An attempt that began leaves it in doubt, unless known to be harmless."""

    def put_back(change: Change, call: CallRow) -> None:
        if step.has_begun and not harmless:
            call_transitions.interrupt(change, call, why, after=seconds)
        else:
            call_transitions.put_back(change, call, after=seconds)

    return _unless_begun(step, put_back)


def halting(step: ToolStep, reason: Reason, why: str) -> Outcome[CallRow]:
    """The fault is not the tool's, so the loop fails. A `resume` takes the call up again."""

    def halt(change: Change, call: CallRow) -> None:
        putting_back(step, why)(change, call)
        transitions.fail(change, change.loops[call.loop_id], reason, why)

    return halt


def then_pausing(outcome: Outcome[CallRow], why: str) -> Outcome[CallRow]:
    def pause(change: Change, call: CallRow) -> None:
        outcome(change, call)
        if (loop := change.loops[call.loop_id]).status.is_live:
            transitions.pause(change, loop, Reason.MIDDLEWARE, why)

    return pause


def _failing(told: str, details: str | None = None) -> Outcome[CallRow]:
    return _noting(details, partial(call_transitions.close, status=CallStatus.FAILED, content=told))


def _noting(details: str | None, outcome: Outcome[CallRow]) -> Outcome[CallRow]:
    def note(change: Change, call: CallRow) -> None:
        call.error = transitions.error_text(details) if details else call.error
        outcome(change, call)

    return note


def _counted(outcome: Outcome[CallRow]) -> Outcome[CallRow]:
    def count(change: Change, call: CallRow) -> None:
        call.failures += 1
        outcome(change, call)

    return count


def _unless_begun(step: ToolStep, outcome: Outcome[CallRow]) -> Outcome[CallRow]:
    """The claim counted an attempt, which is taken back if the tool was never called."""

    def uncount(change: Change, call: CallRow) -> None:
        call.attempts -= not step.has_begun
        outcome(change, call)

    return uncount
