"""Brings a change to rest and writes it."""

import logging

from flask_solidloop.engine.state import call_transitions, hooks, transitions
from flask_solidloop.engine.state.change import Change, Claim
from flask_solidloop.engine.state.next_step import advance
from flask_solidloop.errors import InvalidTransition, SolidLoopError
from flask_solidloop.store.host_session import expire_ours
from flask_solidloop.store.queries import live
from flask_solidloop.store.queries.calls import CallRow
from flask_solidloop.store.states import Reason

logger = logging.getLogger("flask_solidloop")

MAX_HOOK_ROUNDS = 50


def conclude(change: Change) -> None:
    """Runs hooks, applies their controls and advances loops, until none has anything to add."""
    rounds = 0
    while True:
        if hooks.tell(change):
            rounds += 1
        if change.controls and rounds > MAX_HOOK_ROUNDS:
            _break_cycle(change)
        elif change.controls:
            _apply_control(change)
        elif change.touched:
            # A child has the larger id, and goes first, since its parent reads its status.
            change.touched.remove(deepest := max(change.touched))
            advance(change, change.loops[deepest])
        else:
            break
    if change.claimed:
        _confirm(change, change.claimed, after_hooks=rounds > 0)
    change.save()


def join(change: Change) -> None:
    """For a caller's transaction, which the caller commits."""
    conclude(change)
    expire_ours(change.session)
    if change.saved:
        live.announce(change.connection, change.saved)


def commit(change: Change) -> Claim | None:
    """For workers, whose transaction it is. Returns the step that this thread is to run next."""
    conclude(change)
    if claim := change.claimed:
        if claim.work is claim.loop:
            claim.memory.read_history(change.connection, claim.loop)
        if isinstance(claim.work, CallRow) or (claim.work is claim.loop and claim.loop.briefed_at):
            claim.memory.read_briefing(change.connection, claim.loop)
    change.session.commit()

    history_cache = change.runtime.history_cache
    for loop in change.loops.values():
        if not loop.status.is_live:
            history_cache.forget(loop.id)
    if claim and claim.loop.status.is_live:
        history_cache.keep(claim.loop.id, claim.memory)
    return claim


def _apply_control(change: Change) -> None:
    try:
        change.controls.pop(0)(change)
    except InvalidTransition as error:  # Its caller has returned, so there is nobody to raise to.
        logger.warning("A call from inside a step had no effect: %s", error)
    except SolidLoopError as error:  # A foreign key has refused a delete.
        hooks.blame(change, change.loops[min(change.loops)], str(error))


def _break_cycle(change: Change) -> None:
    change.controls.clear()
    for loop in change.loops.values():
        if loop.status.is_live:
            why = "Its hooks keep changing it, and each change runs them again."
            transitions.fail(change, loop, Reason.HOOK_ERROR, why)


def _confirm(change: Change, claim: Claim, *, after_hooks: bool) -> None:
    """Hooks ran after the claim, and may have halted the loop or used up the lease."""
    work = claim.work
    if isinstance(work, CallRow) and work.claim == claim.token and not claim.loop.status.is_live:
        call_transitions.put_back(change, work)
        work.attempts -= 1
    if work.claim != claim.token:
        change.claimed = None
    elif after_hooks:
        change.read_clock()
        work.lease_until = change.after(change.runtime.settings.lease_seconds)
