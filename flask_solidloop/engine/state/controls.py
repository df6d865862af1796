"""The host's controls of a locked loop: pause, resume, stop, freeze, delete and so on."""

from dataclasses import replace
from decimal import Decimal
from typing import Any

from flask_solidloop.engine.state import call_transitions, transitions
from flask_solidloop.engine.state.change import Change
from flask_solidloop.errors import InvalidTransition
from flask_solidloop.limits import Budget
from flask_solidloop.store.models import Loop
from flask_solidloop.store.queries import live, loops, messages
from flask_solidloop.store.queries.rows import LoopRow
from flask_solidloop.store.states import CallStatus, LoopStatus, Reason
from flask_solidloop.store.transactions import deleting


def pause(change: Change, loop: LoopRow) -> None:
    if loop.status.has_ended:
        raise InvalidTransition(f"Loop {loop.id} has {loop.status}, so there is nothing to pause.")
    if loop.status.is_live:
        transitions.pause(change, loop, Reason.REQUESTED)


def resume(change: Change, loop: LoopRow, budget: Budget | None = None) -> None:
    require_not_frozen(loop)
    if loop.status in (LoopStatus.COMPLETED, LoopStatus.STOPPED):
        raise InvalidTransition(f"Loop {loop.id} has {loop.status}. Reopen it with send().")
    require_awaited(change, loop)
    if budget is not None:
        named = {part: str(limit) for part, limit in vars(budget).items() if limit is not None}
        loop.budget = (loop.budget or {}) | named
    if not loop.status.is_live:
        transitions.reopen(change, loop)
        for child in change.children(loop).values():
            if child.status is LoopStatus.PAUSED and not child.frozen:
                resume(change, child)


def merged_budget(resumed: dict[str, Any] | None, agents_budget: Budget | None) -> Budget | None:
    """The parts that `resume(budget=)` has set, and the agent's own for the rest."""
    if not resumed:
        return agents_budget
    kinds: dict[str, Any] = {"tokens": lambda t: int(Decimal(t)), "cost": Decimal, "seconds": float}
    named = {name: kinds[name](text) for name, text in resumed.items() if text is not None}
    return replace(agents_budget or Budget(), **named)


def stop(change: Change, loop: LoopRow) -> None:
    if loop.status is LoopStatus.COMPLETED and not loop.message_due_at:
        raise InvalidTransition(f"Loop {loop.id} has completed, so there is nothing to stop.")
    cancel_calls(change, loop)
    _stop_alone(change, loop)


def cancel_calls(change: Change, loop: LoopRow) -> None:
    """Cancel the open calls of the loop and of its descendants, and stop those that are live."""
    change.save()
    ids = loops.unfinished_descendants(change.connection, loop.id)
    change.add_loops(loops.lock_descendants(change.connection, ids))
    for member in [*(change.loops[below] for below in sorted(ids, reverse=True)), loop]:
        for call in change.open_calls(member):
            what = f"The call was cancelled. {call_transitions.OUTCOME_UNKNOWN}"
            told = what if call.attempts else "The call was cancelled, and did not run."
            call.in_doubt |= call.attempts > 0
            call.outside_result = call.outside_result or call.settlement
            call_transitions.close(change, call, CallStatus.CANCELLED, told)
        if member is not loop and not member.status.has_ended:
            _stop_alone(change, member)


def _stop_alone(change: Change, loop: LoopRow) -> None:
    transitions.abandon_turn(change, loop, "The loop was stopped during this turn.")
    messages.withdraw(change.connection, loop.id)
    if loop.status is not LoopStatus.STOPPED:
        loop.error = None
    loop.needs_turn, loop.message_due_at, loop.not_before = False, None, None
    loop.stopped_position = loop.next_position
    transitions.set_status(change, loop, LoopStatus.STOPPED)
    change.to_advance.add(loop.id)


def freeze(change: Change, loop: LoopRow) -> None:
    if loop.status.is_live:
        transitions.pause(change, loop, Reason.FROZEN)
    loop.frozen = True
    change.to_advance.add(loop.id)


def unfreeze(change: Change, loop: LoopRow) -> None:
    if loop.frozen:
        loop.frozen = False
        change.to_advance.add(loop.id)
        if loop.reason is Reason.FROZEN:
            resume(change, loop)


def withdraw(change: Change, loop: LoopRow, message_id: int | None = None) -> None:
    """Cancels this pending message, or all of them."""
    messages.withdraw(change.connection, loop.id, message_id)
    transitions.refresh_message_due_at(change, loop)


def update_state(change: Change, loop: LoopRow, values: dict[str, Any]) -> None:
    loops.merge_state(change.connection, loop.id, values)
    loop.revision += 1


def delete(change: Change, loop: LoopRow) -> None:
    """Delete the loop. Its running steps find their claims gone, and a parent gets an error."""
    with deleting(change.connection, f"loop {loop.id}"):
        loops.delete(change.connection, loop.id)
    live.sweep(change.connection)
    change.forget(loop)
    change.to_advance.update(loop.ancestors[-1:])


def require_not_frozen(loop: LoopRow | Loop) -> None:
    if loop.frozen:
        raise InvalidTransition(f"Loop {loop.id} is frozen. Call unfreeze() first.")


def require_awaited(change: Change, loop: LoopRow) -> None:
    """Refuse to reopen a child whose parent was told that it failed, and may have replaced it."""
    if loop.ancestors and loop.status in (LoopStatus.FAILED, LoopStatus.STOPPED):
        parent = change.loops[loop.ancestors[-1]]
        waiting = [call for call in change.open_calls(parent) if call.status == "delegated"]
        if not any(call.child_id == loop.id for call in waiting):
            raise InvalidTransition(
                f"Loop {loop.id} has {loop.status}, and its parent has gone on without it. Send "
                f"loop {parent.id} a message instead."
            )
