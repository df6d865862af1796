"""The ways in which a call of a locked loop changes.

Approvals, deferrals and child loops are one mechanism: a call is parked, holding no thread, until
something closes it or makes it pending again.
"""

from collections.abc import Iterable

from flask_solidloop.content import Content, parts_of
from flask_solidloop.engine import hooks
from flask_solidloop.engine.change import Change
from flask_solidloop.engine.transitions import error_text, take_position
from flask_solidloop.llm.chat import Call
from flask_solidloop.mcp.results import as_text
from flask_solidloop.store import calls, messages
from flask_solidloop.store.calls import CallRow
from flask_solidloop.store.loops import LoopRow
from flask_solidloop.store.sessions import SessionRow
from flask_solidloop.store.states import CallStatus, Role

OUTCOME_UNKNOWN = "It may or may not have taken effect: check before you try it again."


def open_calls(
    change: Change,
    loop: LoopRow,
    message_id: int,
    calls_made: Iterable[Call],
    sequential: bool | None,
    sessions: Iterable[SessionRow],
) -> None:
    """Adds the calls of one turn. `sequential` is the agent's `sequential_tool_calls`."""
    writers = {
        tool.name
        for session in sessions
        for tool in session.tools
        if session.transport == "in_process" and not tool.is_read_only
    }
    siblings = change.open_calls(loop)
    for call in calls_made:
        row = calls.new(
            call,
            loop_id=loop.id,
            message_id=message_id,
            position=take_position(loop),
            sequential=bool(sequential),
            exclusive=sequential is None and call.name in writers,
        )
        siblings.append(row)
        change.add(row)
        loop.open_calls += 1


def close(change: Change, call: CallRow, status: CallStatus, content: Content) -> None:
    """Gives the call its one result."""
    loop = change.loops[call.loop_id]
    if call.edited_arguments is not None and call.attempts:
        edit = f"[A person changed the arguments to {as_text(call.edited_arguments)}]\n"
        content = edit + content if isinstance(content, str) else [edit, *parts_of(content)]
    message_id = messages.append(change.connection, loop.id, call.position, Role.TOOL, content)
    change.new_messages.append((loop, message_id))
    change.open_calls(loop).remove(call)
    loop.open_calls -= 1
    _move(change, call, status)
    call.finished_at, call.settlement = change.now, None


def park(change: Change, call: CallRow, status: CallStatus) -> None:
    _move(change, call, status)
    if status in (CallStatus.AWAITING_APPROVAL, CallStatus.INTERRUPTED) and not call.settlement:
        hooks.owe_approval_needed(change, call)


def put_back(change: Change, call: CallRow, *, after: float = 0) -> None:
    """Makes it pending again."""
    _move(change, call, CallStatus.PENDING)
    call.not_before = change.after(after) if after else None


def interrupt(change: Change, call: CallRow, why: str, *, after: float = 0) -> None:
    """Nobody knows whether it took effect. Its next claim asks the tool's `if_interrupted`."""
    put_back(change, call, after=after)
    call.in_doubt, call.error = True, error_text(why)


def _move(change: Change, call: CallRow, status: CallStatus) -> None:
    call.status, call.expires_at = status, None
    call.unclaim()
    change.ring(call, None)
    change.touched.add(call.loop_id)
