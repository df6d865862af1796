"""What people and other systems can decide about a call of a locked loop."""

from typing import Any

from flask_solidloop.engine import call_transitions
from flask_solidloop.engine.change import Change
from flask_solidloop.errors import InvalidTransition
from flask_solidloop.llm.arguments import parse_arguments
from flask_solidloop.store.calls import CallRow
from flask_solidloop.store.states import CallStatus


def approve(
    change: Change, call: CallRow, by: str | None, arguments: dict[str, Any] | None
) -> None:
    edit = None if arguments == parse_arguments(call.raw_arguments) else arguments
    if call.approved and call.status is not CallStatus.CANCELLED:
        if edit != call.edited_arguments:
            raise _too_late(call, "has been approved with other arguments")
        return
    if call.status is not CallStatus.AWAITING_APPROVAL:
        raise _too_late(call, "does not wait for approval")
    call.approved, call.edited_arguments = True, edit
    _sign(change, call, by)
    call_transitions.put_back(change, call)


def reject(change: Change, call: CallRow, by: str | None, reason: str) -> None:
    if call.status is CallStatus.REJECTED:
        return
    if call.status is not CallStatus.AWAITING_APPROVAL:
        raise _too_late(call, "does not wait for approval")
    _sign(change, call, by)
    told = f"A person rejected the call. {reason}".strip()
    call_transitions.close(change, call, CallStatus.REJECTED, told)


def settle(change: Change, call: CallRow, by: str | None, result: dict[str, Any]) -> None:
    """A running call takes it too, since the answer may come before the tool has deferred."""
    wanted = CallStatus.FAILED if result["isError"] else CallStatus.COMPLETED
    if call.status is wanted or (
        call.settlement and call.settlement["isError"] == result["isError"]
    ):
        return
    has_run = call.status is CallStatus.PENDING and call.attempts
    can_wait = call.status in (CallStatus.RUNNING, CallStatus.DEFERRED, CallStatus.INTERRUPTED)
    if call.settlement or not (has_run or can_wait):
        raise _too_late(call, "does not wait for a result")
    call.settlement = result
    _sign(change, call, by)


def retry(change: Change, call: CallRow, by: str | None) -> None:
    if call.status in (CallStatus.PENDING, CallStatus.RUNNING):
        return
    if call.status not in (CallStatus.DEFERRED, CallStatus.INTERRUPTED):
        raise _too_late(call, "is neither deferred nor interrupted")
    call.in_doubt, call.reclaims, call.failures = False, 0, 0
    _sign(change, call, by)
    call_transitions.put_back(change, call)


def _sign(change: Change, call: CallRow, by: str | None) -> None:
    # A settlement by nobody in particular does not wipe out who approved the call.
    if by or not call.decided_at:
        call.decided_by, call.decided_at = by, change.now
    change.touched.add(call.loop_id)


def _too_late(call: CallRow, what: str) -> InvalidTransition:
    return InvalidTransition(f"Tool call {call.id} {what}: its status is {call.status}.")
