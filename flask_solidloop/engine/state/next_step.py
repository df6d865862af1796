"""Reads a locked loop and decides what runs next. Commits, controls and the reaper all end here."""

from datetime import datetime
from typing import Any

from flask_solidloop.engine.state import call_transitions, controls, hooks
from flask_solidloop.engine.state.change import Change
from flask_solidloop.engine.state.transitions import (
    deliver_due,
    message_is_due,
    reopen,
    set_status,
    take_position,
)
from flask_solidloop.mcp.results import error_result, tool_result
from flask_solidloop.store.queries import messages
from flask_solidloop.store.queries.rows import CallRow, LoopRow
from flask_solidloop.store.states import CallStatus, LoopStatus, Reason, WaitingFor

_WRITES_KEPT = "Its changes to the app's database were kept."


def advance(change: Change, loop: LoopRow) -> None:
    """Set the loop's status, and claim or schedule its next step.

    It may be called at any time and any number of times: a second call changes nothing.
    """
    calls = change.calls_to_advance(loop)
    for call in calls:
        _end_wait(change, loop, call)

    can_reopen = (loop.status.has_ended or loop.reason is Reason.REWOUND) and not loop.frozen
    if can_reopen and message_is_due(change, loop):
        reopen(change, loop)
        calls = change.calls_to_advance(loop)  # Now that it is live, more of them need a job.
        if not loop.open_calls:
            deliver_due(change, loop)

    if (change.new_messages or hooks.owes_output(change, loop)) and loop.status.is_live:
        change.to_advance.add(loop.id)  # Come back after its hooks, which may halt the loop.
    elif not loop.status.is_live:
        if loop.waits_on:
            change.schedule(loop, None)
        change.schedule(loop, loop.message_due_at if can_reopen else None)
    elif loop.claim:
        pass  # A turn is running, and its commit comes back here.
    elif loop.open_calls:
        change.schedule(loop, None)
        _advance_calls(change, loop, calls)
    elif loop.needs_turn or message_is_due(change, loop):
        _advance_turn(change, loop)
    elif loop.owes_output:  # This process does not know the agent, so a worker runs the hook.
        change.schedule(loop, change.now)
        _await_worker(change, loop)
    elif loop.message_due_at and loop.next_position == 0:
        _wait(change, loop, WaitingFor.SCHEDULE, until=loop.message_due_at)
    else:
        set_status(change, loop, LoopStatus.COMPLETED)
        change.schedule(loop, loop.message_due_at)


def _advance_turn(change: Change, loop: LoopRow) -> None:
    if loop.waitlist_kind:
        set_status(change, loop, LoopStatus.WAITING, loop.waitlist_kind)
    elif loop.not_before and loop.not_before > change.now:
        _wait(change, loop, WaitingFor.RETRY, until=loop.not_before)
    elif change.claim_or_schedule(loop, loop):
        deliver_due(change, loop)
        loop.draft_id = messages.open_draft(change.writes, loop.id, take_position(loop))
        loop.not_before = None
        set_status(change, loop, LoopStatus.RUNNING)
    else:
        _await_worker(change, loop)


def _advance_calls(change: Change, loop: LoopRow, calls: list[CallRow]) -> None:
    awaited = {_advance_call(change, loop, call) for call in _unblocked(change, calls)}
    if any(call.claim for call in calls):
        set_status(change, loop, LoopStatus.RUNNING)
    elif None in awaited:  # Some call only needs a worker.
        _await_worker(change, loop)
    else:
        most_urgent = next(what for what in WaitingFor if what in awaited)  # In the enum's order.
        set_status(change, loop, LoopStatus.WAITING, most_urgent)


def _unblocked(change: Change, calls: list[CallRow]) -> list[CallRow]:
    """The open calls that need not wait for another of their turn. The rest lose their jobs."""
    if calls[0].sequential:
        return calls[:1]
    writers = [call for call in calls if call.exclusive and call.status in ("pending", "running")]
    writers = [call for call in writers if call.waitlist_kind is not WaitingFor.RESULT]
    first = next((call for call in writers if call.claim), writers[0] if writers else None)
    blocked = {call for call in writers if call is not first}
    for call in blocked:
        change.schedule(call, None)
    return [call for call in calls if call not in blocked]


def _advance_call(change: Change, loop: LoopRow, call: CallRow) -> WaitingFor | None:
    """Claim or schedule a pending call. Returns what it waits for, or `None` for a worker."""
    match call.status:
        case CallStatus.PENDING if call.waitlist_kind:
            return call.waitlist_kind
        case CallStatus.PENDING if call.not_before and call.not_before > change.now:
            change.schedule(call, call.not_before)
            return WaitingFor.RETRY
        case CallStatus.PENDING if change.claim_or_schedule(loop, call):
            call.status = CallStatus.RUNNING
            call.started_at = call.started_at if call.settlement else change.now
            call.attempts += 1
        case CallStatus.AWAITING_APPROVAL:
            return WaitingFor.APPROVAL
        case CallStatus.AWAITING_ANSWER:
            return WaitingFor.ANSWER
        case CallStatus.INTERRUPTED:
            return WaitingFor.DECISION
        case CallStatus.DEFERRED:
            return WaitingFor.RESULT
        case CallStatus.DELEGATED if call.child_id:
            child = change.loops[call.child_id]
            if child.waiting_for and child.waiting_for.needs_a_person:
                return child.waiting_for
            return WaitingFor.CHILDREN if child.status.is_live else WaitingFor.DECISION
    return None


def _end_wait(change: Change, loop: LoopRow, call: CallRow) -> None:
    """Settles a call whose wait has timed out or whose child has ended, even in a paused loop."""
    if call.question and _user_has_written(change, loop):
        why = "The user wrote a message instead of answering the question."
        call_transitions.end_question(change, call, unanswered=why)
    elif call.expires_at and call.expires_at > change.now:
        change.schedule(call, call.expires_at)
    elif call.expires_at:
        _time_out(change, call)
    elif call.status is CallStatus.DELEGATED and call.child_id:
        child = change.loops.get(call.child_id) or change.children(loop).get(call.child_id)
        if child is None:
            call_transitions.settle(change, call, error_result("The agent's loop was deleted."))
        elif child.status.has_ended:
            call_transitions.settle(change, call, _result_of_child(change, child))
        elif child.waiting_for is WaitingFor.ANSWER and _user_has_written(change, loop):
            change.to_advance.add(child.id)


def _user_has_written(change: Change, loop: LoopRow) -> bool:
    return any(message_is_due(change, each) for each in change.lineage(loop))


def _time_out(change: Change, call: CallRow) -> None:
    if call.status is CallStatus.AWAITING_ANSWER:
        call_transitions.end_question(change, call, unanswered="The user did not answer in time.")
    elif call.status is CallStatus.AWAITING_APPROVAL:
        told = f"Nobody approved the {'answer' if call.is_answer else 'call'} in time."
        call_transitions.close(change, call, CallStatus.REJECTED, told)
    elif call.otherwise:
        call.in_doubt = False
        call_transitions.settle(change, call, call.otherwise)
    else:
        call.in_doubt, call.error = True, "No result came in time."
        asks_person = call.approved if call.asks_person is None else call.asks_person
        if asks_person:
            call_transitions.park(change, call, CallStatus.INTERRUPTED)
        else:
            told = f"{call.error} {call_transitions.OUTCOME_UNKNOWN} {_WRITES_KEPT}"
            call_transitions.settle(change, call, error_result(told))


def _result_of_child(change: Change, child: LoopRow) -> dict[str, Any]:
    if child.status is LoopStatus.COMPLETED:
        return tool_result(messages.answer(change.connection, child.answer_id)[0])
    # The model may delegate the task again, so nothing of this child may go on.
    controls.cancel_calls(change, child)
    controls.withdraw(change, child)
    # `child.error` may hold an exception's text, which is not for a model.
    why = child.reason or "by request"
    return error_result(f"The agent {child.status} without an answer ({why}).")


def _await_worker(change: Change, loop: LoopRow) -> None:
    if loop.status is not LoopStatus.RUNNING:  # It stays running between steps.
        set_status(change, loop, LoopStatus.QUEUED)


def _wait(change: Change, loop: LoopRow, what: WaitingFor, until: datetime) -> None:
    set_status(change, loop, LoopStatus.WAITING, what)
    change.schedule(loop, until)
