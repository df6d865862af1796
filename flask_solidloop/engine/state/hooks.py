"""Runs an agent's `on_message` and `on_status`, and notes which later hooks are owed a job."""

import logging
from collections.abc import Callable
from functools import partial

from flask_solidloop.engine.runtime import AnyAgent
from flask_solidloop.engine.runtime.logs import about_loop
from flask_solidloop.engine.state import transitions
from flask_solidloop.engine.state.change import Change, Control
from flask_solidloop.engine.state.held_controls import holding_controls
from flask_solidloop.mcp.methods import FAILURES
from flask_solidloop.store.host_session import commits_refused, expire_ours
from flask_solidloop.store.models import Message
from flask_solidloop.store.queries import roles
from flask_solidloop.store.queries.callbacks import CallbackRow
from flask_solidloop.store.queries.calls import CallRow
from flask_solidloop.store.queries.loops import LoopRow
from flask_solidloop.store.states import LoopStatus, Reason
from flask_solidloop.store.transactions import is_conflict

logger = logging.getLogger("flask_solidloop")


def tell(change: Change) -> bool:
    """Tells the hooks what they have not heard yet. Returns whether any ran."""
    ran = False
    entered, change.new_messages = change.new_messages, []
    for loop, message_id in entered:
        ran |= _run(
            change, loop, "on_message", partial(change.session.get_one, Message, message_id)
        )

    for loop in list(change.loops.values()):
        previous, status = change.told_status[loop.id], loop.status
        if status is not previous:
            change.told_status[loop.id] = status
            ran |= _run(change, loop, "on_status", partial(LoopStatus, previous))
            if status.has_ended and loop.status is status:
                _owe(change, loop, "on_finished")
    return ran


def blame(change: Change, loop: LoopRow, why: str) -> None:
    """Fails the loop for what the host's code did in its transaction, but never undoes a stop."""
    if loop.status in (LoopStatus.STOPPED, LoopStatus.FAILED):
        loop.error = transitions.error_text("\n".join(filter(None, [loop.error, why])))
    else:
        transitions.fail(change, loop, Reason.HOOK_ERROR, why)


def owe_approval_needed(change: Change, call: CallRow) -> None:
    """It goes to the nearest agent that listens: a child's approvals are its parent's too."""
    for loop in reversed(change.lineage(change.loops[call.loop_id])):
        if _owe(change, loop, "on_approval_needed", call.id):
            return


def _owe(change: Change, loop: LoopRow, hook: str, call_id: int | None = None) -> bool:
    agent = change.runtime.agents.get(loop.agent)
    if agent and not agent._overrides(hook):
        return False
    callback = CallbackRow.new(loop_id=loop.id, hook=hook, tool_call_id=call_id, attempts=0)
    change.add(callback)
    change.ring(callback, change.now)
    return True


def _run(change: Change, loop: LoopRow, hook: str, argument: Callable[[], object]) -> bool:
    agent: type[AnyAgent] | None = change.runtime.agents.get(loop.agent)
    if agent is None or not agent._overrides(hook) or not change.runs_hooks:
        return False
    change.save()
    expire_ours(change.session)
    controls: list[Control] = []
    try:
        with (
            about_loop(loop.id),
            holding_controls(loop, controls),
            roles.restored_afterwards(change.connection),
            change.session.begin_nested(),
            commits_refused(change.session, hook),
        ):
            getattr(agent._of(loop), hook)(argument())
    except FAILURES as error:
        if is_conflict(error) or change.connection.invalidated:
            raise  # The whole transaction is tried again.
        with about_loop(loop.id):
            logger.exception("%s.%s raised", loop.agent, hook)
        blame(change, loop, f"{hook} raised {type(error).__name__}: {error}")
    else:
        change.controls += controls
    return True
