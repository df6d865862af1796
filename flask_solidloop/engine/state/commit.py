"""The two ways to change a loop: in a worker's own transaction, or in the host's."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count

from flask_solidloop.engine.runtime import Runtime
from flask_solidloop.engine.runtime.logs import logger
from flask_solidloop.engine.state import call_transitions, hooks, transitions
from flask_solidloop.engine.state.change import Change, Claim
from flask_solidloop.engine.state.next_step import advance
from flask_solidloop.errors import InvalidTransition, SolidLoopError
from flask_solidloop.store import host_session
from flask_solidloop.store.queries import live
from flask_solidloop.store.queries.loops import LoopLocked
from flask_solidloop.store.queries.rows import CallRow, LoopRow
from flask_solidloop.store.states import Reason
from flask_solidloop.store.transactions import disable_timeouts, is_transient, sleep_before_retry

MAX_HOOK_ROUNDS = 50
LOCK_WAIT_SECONDS = 0.25


def commit_change(
    runtime: Runtime,
    loop_id: int,
    edit: Callable[[Change, LoopRow | None], object],
    *,
    should_retry: Callable[[Exception], bool] = is_transient,
    announce: Callable[[set[int]], None] | None = None,
    lock_wait: float = LOCK_WAIT_SECONDS,
    on_blocked: Callable[[], None] = lambda: None,
) -> Claim | None:
    """Lock a loop, let `edit` change it, decide what runs next, and commit `db.session`.

    `edit` gets `None` for a deleted loop. After an error the transaction is rolled back, and all
    is done again if `should_retry` says so. Viewers are notified in the transaction, or by
    `announce` after it. Returns the step that was claimed for this thread, if any.

    If another transaction keeps the loop locked for `lock_wait` seconds, it raises `LoopLocked`.
    With writes of the host's to keep, it calls `on_blocked` instead, and waits.
    """
    session = runtime.db.session()
    for attempt in count():
        try:
            has_open_transaction = bool(host_session.connections_of(session))
            change = Change(runtime)
            if has_open_transaction:
                runtime.restore_role(change.connection)  # The host's code has used it.
            edit(change, _lock(change, loop_id, lock_wait, on_blocked))
            _advance_and_save(change)
            if change.claim:
                _read_history(change, change.claim)
            if not announce:
                live.announce(change.connection, change.changed_loop_ids)
            host_session.commit_keeping_rows(session)
            break
        except Exception as error:
            host_session.roll_back(session)
            if isinstance(error, LoopLocked) or not should_retry(error):
                raise
            if is_transient(error):
                sleep_before_retry(error, attempt)
    _update_cache(change)
    if announce:
        announce(change.changed_loop_ids)
    return change.claim


def never_retry(error: Exception) -> bool:
    return False


@contextmanager
def change_in_host_transaction(runtime: Runtime) -> Iterator[Change]:
    """Yield a change, then decide what runs next and write it. The host commits."""
    yield (change := Change(runtime))
    _advance_and_save(change)
    host_session.expire_ours(change.session)
    live.announce(change.connection, change.changed_loop_ids)


def _lock(
    change: Change, loop_id: int, lock_wait: float, on_blocked: Callable[[], None]
) -> LoopRow | None:
    try:
        return change.lock(loop_id, timeout=lock_wait)
    except LoopLocked:
        if not host_session.has_written(change.session):
            raise
    on_blocked()
    change.connection.detach()  # The pool may open another in its place.
    disable_timeouts(change.connection)
    return change.lock(loop_id)  # In PostgreSQL's own queue, where it can see a deadlock.


def _advance_and_save(change: Change) -> None:
    """Run hooks and pending controls, decide each loop's next step, then write the changed rows."""
    hook_rounds = 0
    while True:
        hook_rounds += hooks.run_pending(change)
        if change.controls and hook_rounds > MAX_HOOK_ROUNDS:
            _fail_for_endless_hooks(change)
        elif change.controls:
            _apply_next_control(change)
        elif change.to_advance:
            # A child has the larger id, and goes first, since its parent reads its status.
            change.to_advance.remove(deepest := max(change.to_advance))
            advance(change, change.loops[deepest])
        else:
            break
    if change.claim:
        _recheck_claim(change, change.claim, after_hooks=hook_rounds > 0)
    change.save()


def _apply_next_control(change: Change) -> None:
    try:
        change.controls.pop(0)(change)
    except InvalidTransition as error:  # Its caller has returned, so there is nobody to raise to.
        logger.warning("A call from inside a step had no effect: %s", error)
    except SolidLoopError as error:  # A foreign key has refused a delete.
        hooks.fail_for_host_error(change, change.loops[min(change.loops)], str(error))


def _fail_for_endless_hooks(change: Change) -> None:
    change.controls.clear()
    for loop in change.loops.values():
        if loop.status.is_live:
            why = "Its hooks keep changing it, and each change runs them again."
            transitions.fail(change, loop, Reason.HOOK_ERROR, why)


def _recheck_claim(change: Change, claim: Claim, *, after_hooks: bool) -> None:
    """Hooks that ran after the claim may have halted the loop, or used up the lease."""
    row = claim.row
    if isinstance(row, CallRow) and row.claim == claim.token and not claim.loop.status.is_live:
        call_transitions.make_pending(change, row)
        row.attempts -= 1
    if row.claim != claim.token:
        change.claim = None
    elif after_hooks:
        change.read_clock()
        row.lease_until = change.after(change.runtime.settings.lease_seconds)


def _read_history(change: Change, claim: Claim) -> None:
    """Read what the claimed step needs now, so that it can run without a connection."""
    is_turn = claim.row is claim.loop
    if is_turn:
        claim.history.refresh_messages(change.connection, claim.loop)
    if isinstance(claim.row, CallRow) or (is_turn and claim.loop.initialized_at):
        claim.history.refresh_tools(change.connection, claim.loop)


def _update_cache(change: Change) -> None:
    if change.claim:
        change.runtime.history_cache.put(change.claim.loop.id, change.claim.history)
    for loop in change.loops.values():
        if not loop.status.is_live:
            change.runtime.history_cache.forget(loop.id)
