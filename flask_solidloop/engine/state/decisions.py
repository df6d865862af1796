"""What people and other systems can decide about a call of a locked loop."""

from typing import Any

from flask_solidloop.engine.state import business_keys, call_transitions
from flask_solidloop.engine.state.change import Change
from flask_solidloop.errors import InvalidTransition
from flask_solidloop.llm.arguments import as_text, parse_arguments
from flask_solidloop.store.queries.rows import CallRow
from flask_solidloop.store.states import CallStatus

Json = dict[str, Any]


def approve(
    change: Change, call: CallRow, by: str | None, edit: Json | None, filled: Json | None
) -> None:
    """`filled` is the person's edit with the tool's defaults written out."""
    is_models_own = edit is None or edit == parse_arguments(call.raw_arguments)
    is_unchanged = filled == call.arguments or (is_models_own and call.edited_arguments is None)
    if call.approved and call.status is not CallStatus.CANCELLED:
        if not is_unchanged and edit != call.edited_arguments:
            raise _too_late(call, "has been approved with other arguments")
        if edit is None and call.edited_arguments is not None:
            raise _too_late(call, "has been approved with other arguments")
        return
    if call.status is not CallStatus.AWAITING_APPROVAL:
        raise _too_late(call, "does not wait for approval")
    if edit is not None and not is_unchanged:
        call.edited_arguments, call.filled_arguments = edit, as_text(filled)
        business_keys.note_edit(call)
    call.approved, call.error, call.failures = True, None, 0
    _record_decider(change, call, by)
    call_transitions.make_pending(change, call)


def reject(change: Change, call: CallRow, by: str | None, reason: str) -> None:
    if call.status is CallStatus.REJECTED:
        return
    if call.status is not CallStatus.AWAITING_APPROVAL:
        raise _too_late(call, "does not wait for approval")
    _record_decider(change, call, by)
    told = f"A person rejected the {'answer' if call.is_answer else 'call'}. {reason}".strip()
    call_transitions.close(change, call, CallStatus.REJECTED, told)


def answer(
    change: Change, call: CallRow, by: str | None, question: Json | None, given: Json
) -> None:
    """`question` is the one that the person has seen, and `given` what `end_question` takes."""
    if call.status is not CallStatus.AWAITING_ANSWER or call.question != question:
        last = call.answers[-1] if call.answers else {}
        is_repeat = given.items() <= last.items() and call.status is not CallStatus.CANCELLED
        if is_repeat and (not question or question["message"] == last["message"]):
            return
        raise _too_late(call, "does not wait for this answer")
    call_transitions.end_question(change, call, **given)
    call.answered_by = by


def require_as_seen(call: CallRow, preview: str | None) -> None:
    """Refuse an approval that was given to another preview than the call has now."""
    if call.status is CallStatus.AWAITING_APPROVAL and call.preview != preview:
        raise _too_late(call, "has a new preview, which has to be read first")


def settle(change: Change, call: CallRow, by: str | None, result: Json) -> None:
    """`complete` and `fail`. With `by` it is a person's decision, and without, another system's.

    A result that cannot close the call is kept as its `outside_result`.
    """
    cannot_have_run = call.status in (CallStatus.AWAITING_APPROVAL, CallStatus.REJECTED)
    if cannot_have_run or call.question or call.is_answer or call.child_id or not call.attempts:
        raise _too_late(call, "does not wait for a result")

    if call.settlement or not call.status.is_open:
        _settle_late(change, call, by, result)
    elif call.status in (CallStatus.PENDING, CallStatus.RUNNING):
        if by and (call.status is CallStatus.PENDING or call.attempts > 1):
            raise _too_late(call, "is being run again")
        call.outside_result = call.outside_result or result  # The tool may be about to defer.
    elif by or result["isError"] or not call.lost_writes:
        _record_decider(change, call, by)
        call.in_doubt, call.otherwise = False, None
        call_transitions.settle(change, call, result)
    else:
        call.outside_result = call.outside_result or result


def _settle_late(change: Change, call: CallRow, by: str | None, result: Json) -> None:
    had_failed = call.settlement["isError"] if call.settlement else call.status != "completed"
    if not call.in_doubt and not call.otherwise:
        if had_failed == result["isError"]:
            return
        if by:
            raise _too_late(call, "has another result")
    call.outside_result = call.outside_result or result
    for repeat in change.open_calls(change.loops[call.loop_id]):
        if repeat is not call and repeat.idempotency_key == call.idempotency_key:
            repeat.outside_result = repeat.outside_result or result
            if repeat.status is CallStatus.DEFERRED:
                call_transitions.use_outside_result(change, repeat)


def retry(change: Change, call: CallRow, by: str | None) -> None:
    if call.status in (CallStatus.PENDING, CallStatus.RUNNING) and not call.settlement:
        return
    if call.status not in (CallStatus.DEFERRED, CallStatus.INTERRUPTED):
        raise _too_late(call, "is neither deferred nor interrupted")
    call.in_doubt, call.reclaims, call.failures = False, 0, 0
    _record_decider(change, call, by)
    call_transitions.make_pending(change, call)


def _record_decider(change: Change, call: CallRow, by: str | None) -> None:
    # A result without `by` does not erase who approved the call.
    if by or not call.decided_at:
        call.decided_by, call.decided_at = by, change.now
    change.to_advance.add(call.loop_id)


def _too_late(call: CallRow, what: str) -> InvalidTransition:
    return InvalidTransition(f"Tool call {call.id} {what}: its status is {call.status}.")
