"""The ways in which a call of a locked loop changes.

Approvals, deferrals and child loops are one mechanism: a call is parked, holding no thread, until
something closes it or makes it pending again.
"""

from collections.abc import Iterable
from typing import Any

from flask_solidloop.agent import overrides
from flask_solidloop.content import Content, parts_of
from flask_solidloop.engine.runtime import Runtime
from flask_solidloop.engine.state import answers, business_keys, hooks, idempotency
from flask_solidloop.engine.state.change import Change
from flask_solidloop.engine.state.transitions import mark_sessions_changed, take_position
from flask_solidloop.llm.arguments import as_text
from flask_solidloop.llm.chat import Call
from flask_solidloop.mcp.results import result_content
from flask_solidloop.middleware.stack import has_host_layers
from flask_solidloop.store.queries import calls, messages, sessions
from flask_solidloop.store.queries.rows import CallRow, LoopRow
from flask_solidloop.store.queries.sessions import SessionRow
from flask_solidloop.store.states import CallStatus, Role

OUTCOME_UNKNOWN = "It may or may not have taken effect: check before you try it again."


def add_calls(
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
    readers = {tool.name for tool in local} - writers
    new = [
        calls.new(
            call,
            loop_id=loop.id,
            message_id=message_id,
            position=take_position(loop),
            sequential=bool(sequential),
            exclusive=sequential is None and call.name in writers,
            read_only=call.name in readers,
        )
        for call in calls_made
    ]
    idempotency.reuse_keys(change, loop, new, tools)
    for row in new:
        change.add(row)
    loop.open_calls += len(new)


def hold_answer(
    change: Change, loop: LoopRow, message_id: int, preview: str, timeout: float | None
) -> None:
    """Add the call by which a person approves this hidden message."""
    made, position = Call("", "answer", "{}"), take_position(loop)
    call = calls.new(made, loop_id=loop.id, message_id=message_id, position=position)
    call.is_answer, call.preview = True, preview
    change.add(call)
    loop.open_calls += 1
    change.save()  # The hook's row needs the call's id.
    park(change, call, CallStatus.AWAITING_APPROVAL, timeout)


def has_middleware(runtime: Runtime, agent_name: str) -> bool:
    """Whether the host may have a layer around this agent's calls."""
    agent = runtime.agents.get(agent_name)
    is_plain = agent and not overrides(agent, "configure_tool_middlewares")
    return not is_plain or has_host_layers(runtime.tool_middlewares)


def settle(change: Change, call: CallRow, result: dict[str, Any], *, after: float = 0) -> None:
    """Closes the call with this MCP result, but first has any tool middleware see it."""
    if has_middleware(change.runtime, change.loops[call.loop_id].agent) and not call.is_answer:
        make_pending(change, call, after=after)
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
    """Add the call's result to the history, and give the call its final status."""
    loop = change.loops[call.loop_id]
    if call.edited_arguments is not None and (call.attempts or status is CallStatus.COMPLETED):
        edit = f"[A person changed the arguments to {as_text(call.arguments)}]\n"
        content = edit + content if isinstance(content, str) else [edit, *parts_of(content)]
    if call.has_key and status is CallStatus.CANCELLED and call.status in ("pending", "running"):
        call.lost_writes |= call.attempts > 0 and not call.settlement  # Its commit will not come.
    loop.open_calls -= 1
    _set_status(change, call, status)
    call.finished_at, call.settlement = change.now, None
    if call.is_answer:
        return answers.end_hold(change, call, content)
    message_id = messages.append(change.writes, loop.id, call.position, Role.TOOL, content)
    change.new_messages.append((loop, message_id))
    (business_keys if call.has_key else idempotency).note_outcome(change, call)
    if loop.next_agent and not loop.open_calls:
        loop.first_agent = loop.first_agent or loop.agent
        loop.agent, loop.next_agent, loop.initialized_at = loop.next_agent, None, None
    return None


def park(change: Change, call: CallRow, status: CallStatus, timeout: float | None = None) -> None:
    """Let the call wait, with no job, for a person, a result from outside or a child loop."""
    _set_status(change, call, status)
    call.expires_at = None if timeout is None else change.after(timeout)
    if status in (CallStatus.AWAITING_APPROVAL, CallStatus.INTERRUPTED):
        hooks.schedule_for_call(change, call, "on_approval_needed")
    elif status is CallStatus.AWAITING_ANSWER:
        hooks.schedule_for_call(change, call, "on_question")


def end_question(change: Change, call: CallRow, **answer: Any) -> None:
    """Let the call run again, with a `value` for its question or with why it is `unanswered`."""
    assert call.question
    call.answers = [*(call.answers or ()), {"message": call.question["message"], **answer}]
    make_pending(change, call)


def make_pending(change: Change, call: CallRow, *, after: float = 0) -> None:
    """Let the call run again, or for the first time, `after` so many seconds."""
    _set_status(change, call, CallStatus.PENDING)
    call.not_before = change.after(after) if after else None


def note_interruption(change: Change, call: CallRow) -> None:
    """Record that the call may have had an effect, also on its MCP session's state."""
    call.in_doubt = True
    if sessions.note_possible_write(change.connection, call.loop_id, call.name):
        mark_sessions_changed(change, change.loops[call.loop_id])


def _set_status(change: Change, call: CallRow, status: CallStatus) -> None:
    call.status = status
    call.expires_at = call.question = None
    call.unclaim()
    change.schedule(call, None)
    change.to_advance.add(call.loop_id)
