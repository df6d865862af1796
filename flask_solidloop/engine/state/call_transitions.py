"""The ways in which a call of a locked loop changes.

Approvals, deferrals and child loops are one mechanism: a call is parked, holding no thread, until
something closes it or makes it pending again.
"""

from collections.abc import Iterable
from typing import Any

from flask_solidloop.content import Content, parts_of
from flask_solidloop.engine.runtime import Runtime
from flask_solidloop.engine.state import hooks, idempotency
from flask_solidloop.engine.state.change import Change
from flask_solidloop.engine.state.transitions import take_position
from flask_solidloop.llm.arguments import as_text
from flask_solidloop.llm.chat import Call
from flask_solidloop.mcp.results import result_content
from flask_solidloop.store.queries import calls, messages, sessions
from flask_solidloop.store.queries.calls import CallRow
from flask_solidloop.store.queries.loops import LoopRow
from flask_solidloop.store.queries.sessions import SessionRow
from flask_solidloop.store.states import CallStatus, Role

OUTCOME_UNKNOWN = "It may or may not have taken effect: check before you try it again."


def open_calls(
    change: Change,
    loop: LoopRow,
    message_id: int,
    calls_made: Iterable[Call],
    sequential: bool | None,
    servers: list[SessionRow],
) -> None:
    """Adds the calls of one turn. `sequential` is the agent's `sequential_tool_calls`."""
    tools = {tool.name: tool for server in servers for tool in server.tools}
    local = [tool for each in servers if each.transport == "in_process" for tool in each.tools]
    writers = {tool.name for tool in local if not tool.is_read_only}
    new = [
        calls.new(
            call,
            loop_id=loop.id,
            message_id=message_id,
            position=take_position(loop),
            sequential=bool(sequential),
            exclusive=sequential is None and call.name in writers,
        )
        for call in calls_made
    ]
    idempotency.reuse_keys(change, loop, new, tools)
    change.open_calls(loop).extend(new)
    for row in new:
        change.add(row)
    loop.open_calls += len(new)


def has_middleware(runtime: Runtime, agent_name: str) -> bool:
    """Whether the host may have a layer around this agent's calls."""
    agent = runtime.agents.get(agent_name)
    is_plain = agent and not agent._overrides("configure_tool_middlewares")
    return not (is_plain and runtime.tool_middlewares._is_built_in)


def settle(change: Change, call: CallRow, result: dict[str, Any], *, after: float = 0) -> None:
    """Closes the call with this MCP result, but first has any tool middleware see it."""
    if has_middleware(change.runtime, change.loops[call.loop_id].agent):
        put_back(change, call, after=after)
        call.settlement = result
    else:
        status = CallStatus.FAILED if result["isError"] else CallStatus.COMPLETED
        close(change, call, status, result_content(result))


def use_outside_result(change: Change, call: CallRow) -> bool:
    """Settles the call with its `outside_result`, unless that would stand in for lost writes."""
    result = call.outside_result
    if not result or (call.lost_writes and not result["isError"]):
        return False
    call.in_doubt, call.outside_result = False, None
    settle(change, call, result)
    return True


def close(change: Change, call: CallRow, status: CallStatus, content: Content) -> None:
    """Gives the call its one result."""
    loop = change.loops[call.loop_id]
    if call.edited_arguments is not None and (call.attempts or status is CallStatus.COMPLETED):
        edit = f"[A person changed the arguments to {as_text(call.arguments)}]\n"
        content = edit + content if isinstance(content, str) else [edit, *parts_of(content)]
    message_id = messages.append(change.connection, loop.id, call.position, Role.TOOL, content)
    change.new_messages.append((loop, message_id))
    change.open_calls(loop).remove(call)
    loop.open_calls -= 1
    _move(change, call, status)
    call.finished_at, call.settlement = change.now, None
    idempotency.note_outcome(change, call)


def park(change: Change, call: CallRow, status: CallStatus) -> None:
    _move(change, call, status)
    if status in (CallStatus.AWAITING_APPROVAL, CallStatus.INTERRUPTED):
        hooks.owe_approval_needed(change, call)


def put_back(change: Change, call: CallRow, *, after: float = 0) -> None:
    """Makes it pending again."""
    _move(change, call, CallStatus.PENDING)
    call.not_before = change.after(after) if after else None


def note_interruption(change: Change, call: CallRow) -> None:
    """Its worker could not report on it, so it may have written in its server's session."""
    call.in_doubt = True
    if sessions.note_possible_write(change.connection, call.loop_id, call.name):
        loop = change.loops[call.loop_id]
        loop.briefed_at = loop.briefed_at and change.now


def _move(change: Change, call: CallRow, status: CallStatus) -> None:
    call.status, call.expires_at = status, None
    call.unclaim()
    change.ring(call, None)
    change.touched.add(call.loop_id)
