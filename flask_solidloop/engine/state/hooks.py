"""Runs the hooks that belong inside a change, and schedules those that follow its commit."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

from flask_solidloop.agent import overrides
from flask_solidloop.engine.runtime.logs import about_loop, logger
from flask_solidloop.engine.state import transitions
from flask_solidloop.engine.state.change import Change, Control
from flask_solidloop.engine.state.held_controls import holding_controls
from flask_solidloop.mcp.methods import FAILURES
from flask_solidloop.store.host_session import commits_refused, expire_ours
from flask_solidloop.store.models import Message
from flask_solidloop.store.queries import roles
from flask_solidloop.store.queries.batch import resolved
from flask_solidloop.store.queries.rows import CallbackRow, CallRow, LoopRow
from flask_solidloop.store.states import LoopStatus, Reason
from flask_solidloop.store.transactions import is_conflict

MAX_ATTEMPTS = 12
"""Of a hook that runs after the commit."""


def run_pending(change: Change) -> bool:
    """Call the hooks for each new message, answer and status. Returns whether any ran."""

    def load(message_id: int) -> Message:
        return change.session.get_one(Message, resolved(message_id))

    ran = False
    new_messages, change.new_messages = change.new_messages, []
    for loop, message_id in new_messages:
        ran |= _run(change, loop, "on_message", partial(load, message_id))

    for loop in list(change.loops.values()):
        if owes_output(change, loop) and loop.status.is_live:
            ran |= _run_on_output(change, loop)
        previous, status = change.reported_status[loop.id], loop.status
        if status is not previous:
            change.reported_status[loop.id] = status
            ran |= _run(change, loop, "on_status", partial(LoopStatus, previous))
            if status.has_ended and loop.status is status:
                _schedule(change, loop, "on_finished")
    return ran


def owes_output(change: Change, loop: LoopRow) -> bool:
    """Whether `on_output` has yet to run for the loop's answer, and can in this change."""
    return loop.owes_output and loop.agent in change.runtime.agents and change.runs_hooks


def _run_on_output(change: Change, loop: LoopRow) -> bool:
    """If the hook raises, the loop fails, and the hook runs again when the loop goes on."""
    verbs: Any = change.runtime.verbs  # It reads only the agent of the loop that it is given.
    ran = _run(change, loop, "on_output", lambda: verbs.output(loop, loop.answer_id))
    loop.owes_output = not loop.status.is_live
    return ran


def schedule_for_call(change: Change, call: CallRow, hook: str) -> None:
    """Schedule that hook of the call's agent, or of its nearest ancestor with one."""
    for loop in reversed(change.lineage(change.loops[call.loop_id])):
        if _schedule(change, loop, hook, call.id):
            return


def retry_later(change: Change, callback: CallbackRow, why: str) -> None:
    """Count a failed run of a scheduled hook. After the last, its row stays for people to see."""
    callback.unclaim()
    callback.attempts += 1
    callback.error = transitions.error_text(why)
    if callback.attempts < MAX_ATTEMPTS:
        change.schedule(callback, change.after(2**callback.attempts))
    else:
        logger.error("%s is given up after %s attempts", callback.hook, callback.attempts)


def fail_for_host_error(change: Change, loop: LoopRow, why: str) -> None:
    """Fail the loop for what the host's code did in this change, but never undo a stop."""
    if loop.status in (LoopStatus.STOPPED, LoopStatus.FAILED):
        loop.error = transitions.error_text("\n".join(filter(None, [loop.error, why])))
    else:
        transitions.fail(change, loop, Reason.HOOK_ERROR, why)


def _schedule(change: Change, loop: LoopRow, hook: str, call_id: int | None = None) -> bool:
    """Returns false if the agent has no such hook. An agent that is unknown here may have one."""
    agent = change.runtime.agents.get(loop.agent)
    if agent and not overrides(agent, hook):
        return False
    callback = CallbackRow.new(loop_id=loop.id, hook=hook, tool_call_id=call_id, attempts=0)
    change.add(callback)
    change.schedule(callback, change.now)
    return True


def _run(change: Change, loop: LoopRow, hook: str, argument: Callable[[], object]) -> bool:
    """Call a hook in a savepoint, with the change so far written. Returns whether it ran."""
    agent = change.runtime.agents.get(loop.agent)
    if agent is None or not overrides(agent, hook) or not change.runs_hooks:
        return False
    change.save()
    expire_ours(change.session)
    controls: list[Control] = []
    with about_loop(loop.id):
        try:
            with (
                holding_controls(loop, controls),
                roles.restored_afterwards(change.connection),
                change.session.begin_nested(),
                commits_refused(change.session, hook),
            ):
                instance, given = change.runtime.agent_of(loop), argument()
                with change.runtime.context_of(instance) if hook == "on_output" else nullcontext():
                    getattr(instance, hook)(given)
        except FAILURES as error:
            if is_conflict(error) or change.connection.invalidated:
                raise  # The whole transaction is tried again.
            logger.exception("%s.%s raised", loop.agent, hook)
            fail_for_host_error(change, loop, f"{hook} raised {type(error).__name__}: {error}")
        else:
            change.controls += controls
    return True
