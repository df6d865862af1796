"""What becomes of a call that asks for its business key: see `state/business_keys.py`."""

from dataclasses import dataclass
from uuid import UUID

from flask_solidloop.content import parts_of
from flask_solidloop.engine.state import business_keys, call_transitions
from flask_solidloop.engine.state.change import Change
from flask_solidloop.mcp.results import tool_result
from flask_solidloop.store.queries import business_keys as stored
from flask_solidloop.store.queries import calls
from flask_solidloop.store.queries.rows import CallRow
from flask_solidloop.store.states import CallStatus

RETRY_SECONDS = 0.25
LONGEST_WAIT = 3600


@dataclass(frozen=True, slots=True)
class KeyRequest:
    key: UUID
    may_repeat: bool
    """Whether the tool may run again, unasked, after a call whose outcome is unknown."""


def apply_request(change: Change, call: CallRow, request: KeyRequest) -> None:
    if call.has_key:  # A person has edited its arguments, which may name another act.
        business_keys.release(change, call)
        call.in_doubt = False
    if (row := stored.lock(change.connection, request.key)) is None:
        return call_transitions.make_pending(change, call, after=RETRY_SECONDS)
    call_transitions.make_pending(change, call)
    owner = calls.read(change.connection, row.call_id) if row.call_id else None
    if not call.in_doubt or row.has_succeeded:  # It may have run before its tool had a key.
        call.error, call.in_doubt, call.attempts = None, False, 0

    if row.has_succeeded:
        _give_earlier_result(change, call, owner)
    elif owner and owner.status.is_open:
        stored.update(change.connection, request.key, has_waiters=True)
        change.add_to_waitlist(call, business_keys.waitlist_of(request.key), LONGEST_WAIT)
        call.error = f"It waits for call {owner.id} of loop {owner.loop_id}, which has its key."
    else:
        stored.update(change.connection, request.key, call_id=call.id)
        call.has_key, call.idempotency_key = True, request.key
        if row.call_id:
            _inherit_doubt(change, call, owner, request.may_repeat)
    return None


def _give_earlier_result(change: Change, call: CallRow, owner: CallRow | None) -> None:
    note = business_keys.DONE_EARLIER
    if owner:
        earlier = stored.result_of(change.connection, owner.loop_id, owner.position)
        parts = [f"{note}The result of that call of {owner.name} follows.]", *parts_of(earlier)]
    else:
        parts = [f"{note}That call's result is no longer stored.]"]
    is_text = all(isinstance(part, str) for part in parts)
    result = tool_result("\n".join(map(str, parts)) if is_text else parts)
    call.read_only = True
    call_transitions.settle(change, call, result)


def _inherit_doubt(change: Change, call: CallRow, owner: CallRow | None, may_repeat: bool) -> None:
    """The last call with the key was cut off or deleted, and may have had its effect."""
    call.in_doubt = True
    if owner:
        call.outside_result, call.lost_writes = owner.outside_result, owner.lost_writes
    if call.outside_result or not may_repeat:
        call.attempts += 1  # That call's attempt is now this one's.
        if not call_transitions.use_outside_result(change, call):
            which = f"Call {owner.id} of loop {owner.loop_id}" if owner else "An earlier call"
            call.error = f"{which} had the same key, and its outcome is unknown."
            call_transitions.park(change, call, CallStatus.INTERRUPTED)
