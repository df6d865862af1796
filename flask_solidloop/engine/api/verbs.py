"""Implements `Verbs`: the methods of agents and models, in the transaction of `db.session`."""

from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from typing import Any, cast
from uuid import uuid4

import psycopg
import sqlalchemy as sa
from sqlalchemy.orm.attributes import set_committed_value

from flask_solidloop.agent import agent_for, overrides
from flask_solidloop.content import Content, storable
from flask_solidloop.engine.api import inputs, waiting
from flask_solidloop.engine.api.host_mcp_client import HostMcpClient
from flask_solidloop.engine.runtime import Runtime, tracing
from flask_solidloop.engine.runtime.agent_settings import setting
from flask_solidloop.engine.state import controls, decisions, rewind, starts, transitions
from flask_solidloop.engine.state.change import Change
from flask_solidloop.engine.state.commit import change_in_host_transaction
from flask_solidloop.engine.state.held_controls import SentMessage, held_controls_for
from flask_solidloop.engine.steps.call_context import LoopContext
from flask_solidloop.engine.steps.tool.lookup import find_tool
from flask_solidloop.engine.steps.turn import output
from flask_solidloop.errors import InvalidTransition, ToolError
from flask_solidloop.limits import Budget
from flask_solidloop.mcp.questions import check_answer
from flask_solidloop.mcp.results import error_result, tool_result
from flask_solidloop.store import subjects
from flask_solidloop.store.models import Loop, McpSession, Message, ToolCall
from flask_solidloop.store.models.base import id_of
from flask_solidloop.store.models.state_column import State
from flask_solidloop.store.queries import loops, messages, sessions
from flask_solidloop.store.queries.lanes import lane_of
from flask_solidloop.store.queries.queue import NO_ROW, Job, JobKind, Placement
from flask_solidloop.store.queries.rows import CallRow, LoopRow
from flask_solidloop.store.states import CallStatus, MessageStatus
from flask_solidloop.store.verb_protocol import Json, When
from flask_solidloop.update import Update


class EngineVerbs:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._db = runtime, runtime.db

    def start(
        self,
        agent: type[Any],
        content: Content,
        subject: object,
        title: str | None,
        state: Json | None,
        key: str | None,
        at: When,
        tenant: object,
        priority: int | None,
        marks: Json | None = None,
    ) -> Loop:
        starts.require_registered(self._runtime, agent)
        content, at = inputs.content(content), inputs.when(at)
        subject_type, subject_id = (None, None) if subject is None else subjects.identify(subject)
        columns = {"agent": agent.name, "subject_type": subject_type, "subject_id": subject_id}
        values = inputs.json_object({} if state is None else state, "state=")
        given = {"title": inputs.title(title), "state": values, "key": inputs.key(key)}
        if overrides(agent, "tenant") or overrides(agent, "priority"):
            instance = agent_for(agent, unsaved := Loop(**columns, **given))
            instance.loop, instance.subject = unsaved, subject
            tenant = setting(instance, "tenant") if tenant is None else tenant
            priority = setting(instance, "priority") if priority is None else priority
        order = {"tenant": inputs.tenant(tenant), "priority": inputs.priority(priority)}
        with change_in_host_transaction(self._runtime) as change:
            loop_id = starts.start(change, content, at, marks, **columns, **given, **order)
        return change.session.get_one(Loop, loop_id)

    def send(
        self, loop: Loop, content: Content, key: str | None, at: When, **marks: Any
    ) -> Message:
        checked = inputs.content(content), inputs.key(key), inputs.when(at)
        if (held := held_controls_for(loop)) is not None:
            controls.require_not_frozen(loop)
            message_id = messages.post(
                self._db.session.connection(), id_of(loop), *checked, **marks
            )
            held.append(SentMessage(id_of(loop), message_id))
        else:
            with change_in_host_transaction(self._runtime) as change:
                _prepare_for_message(change, loop)
                message_id = messages.post(change.connection, id_of(loop), *checked, **marks)
                if id_of(loop) in change.loops:
                    SentMessage(id_of(loop), message_id)(change)
        return self._db.session.get_one(Message, message_id)

    def cancel(self, message: Message) -> bool:
        self._control(_loop_of(message), partial(controls.withdraw, message_id=id_of(message)))
        status = messages.status(self._db.session.connection(), id_of(message))
        return status in (MessageStatus.PENDING, MessageStatus.CANCELLED)

    def control(self, loop: Loop, name: str) -> None:
        self._control(loop, getattr(controls, name))

    def resume(self, loop: Loop, budget: Budget | None) -> None:
        if not isinstance(budget, Budget | None):
            raise TypeError("budget= takes a Budget, such as Budget(tokens=100_000).")
        self._control(loop, partial(controls.resume, budget=budget))

    def fork(self, loop: Loop, message: Message) -> Loop:
        with change_in_host_transaction(self._runtime) as change:
            fork_id = starts.fork(change, _locked(change, id_of(loop)), message)
        return change.session.get_one(Loop, fork_id)

    def rewind(self, loop: Loop, message: Message, force: bool) -> None:
        rewind.require_start_of_turn(id_of(loop), message)
        self._control(loop, partial(rewind.rewind, message_id=id_of(message), force=force))

    def update_state(self, loop: Loop, values: Json) -> None:
        values = inputs.json_object(values, "update_state()")
        if held_controls_for(loop) is not None:  # It is written later, but must be refused now.
            state = State(loop.state | values)
            loops.check_state_size(self._db.session.connection(), id_of(loop), state)
            set_committed_value(loop, "state", state)
        self._control(loop, partial(controls.update_state, values=values))

    def approve(self, call: ToolCall, by: object, arguments: Json | None) -> None:
        edit = filled = None if arguments is None else inputs.arguments(arguments)
        if edit not in (None, call.arguments) and call.status is CallStatus.AWAITING_APPROVAL:
            filled = self._checked_edit(call, edit or {})
        seen, person = call.preview, inputs.person(by)

        def approve(change: Change, row: CallRow) -> None:
            decisions.require_as_seen(row, seen)
            decisions.approve(change, row, person, edit, filled)

        self._decide(call, approve)

    def answer(self, call: ToolCall, value: object, by: object) -> None:
        given = inputs.json_object({"value": value}, "An answer")
        if call.question:
            check_answer(call.question.schema, given["value"])
        self._end_question(call, by, given)

    def decline(self, call: ToolCall, by: object) -> None:
        self._end_question(call, by, {"unanswered": "The user declined to answer the question."})

    def _end_question(self, call: ToolCall, by: object, given: Json) -> None:
        seen = asdict(call.question) if call.question else None
        decision = partial(decisions.answer, by=inputs.person(by), question=seen, given=given)
        self._decide(call, decision)

    def reject(self, call: ToolCall, reason: str, by: object) -> None:
        reason = storable(str(reason or ""))
        self._decide(call, partial(decisions.reject, by=inputs.person(by), reason=reason))

    def complete(self, call: ToolCall, result: object, by: object) -> None:
        self._decide(
            call, partial(decisions.settle, by=inputs.person(by), result=tool_result(result))
        )

    def fail(self, call: ToolCall, reason: str, by: object) -> None:
        result = error_result(str(reason))
        self._decide(call, partial(decisions.settle, by=inputs.person(by), result=result))

    def retry(self, call: ToolCall, by: object) -> None:
        self._decide(call, partial(decisions.retry, by=inputs.person(by)))

    def output(self, loop: Loop, answer_id: int) -> Any:
        text, stored = messages.answer(self._db.session.connection(), answer_id)
        if loop.agent not in self._runtime.agents:
            return text
        return output.read(setting(self._runtime.agent_of(loop), "output_type"), text, stored)

    def wait(self, loop: Loop, timeout: float | None) -> None:
        waiting.wait(self._runtime, loop, timeout)

    def stream(self, loop: Loop, include: tuple[str, ...]) -> Iterator[Update]:
        return waiting.stream(self._runtime, loop, include)

    def mcp(self, session: McpSession, by: object) -> HostMcpClient:
        on_change = partial(self._control, _loop_of(session), transitions.mark_sessions_changed)
        return HostMcpClient(self._runtime, session, inputs.person(by), on_change)

    def _control(self, loop: Loop, control: Callable[[Change, LoopRow], None]) -> None:
        loop_id = id_of(loop)

        def apply(change: Change) -> None:
            control(change, _locked(change, loop_id))

        if (held := held_controls_for(loop)) is not None:
            held.append(apply)
        else:
            with change_in_host_transaction(self._runtime) as change:
                apply(change)

    def _decide(self, call: ToolCall, decision: Callable[[Change, CallRow], None]) -> None:
        call_id = id_of(call)

        def control(change: Change, loop: LoopRow) -> None:
            decision(change, cast(CallRow, change.row(JobKind.TOOL_CALL, loop, call_id)))

        self._control(_loop_of(call), control)

    def _checked_edit(self, call: ToolCall, arguments: Json) -> Json:
        """The edit with the tool's defaults. Raises `ValueError` if the tool would refuse it."""
        if call.is_answer:
            raise ValueError("A held answer cannot be edited. Reject it, and say what to change.")
        agent = self._runtime.agent_of(_loop_of(call))
        known = sessions.read(self._db.session.connection(), call.loop_id)
        try:
            found = find_tool(agent, known, call.name)
        except ToolError as error:
            raise ValueError(str(error)) from None
        ctx = LoopContext(agent)
        if errors := found.server.argument_errors(found.tool, arguments, ctx):
            raise ValueError(errors)
        return found.server.with_defaults(found.tool, arguments, ctx)


def _prepare_for_message(change: Change, loop: Loop) -> None:
    """Lock the loop, and check that it takes a message. Failing that, let a worker notice it."""
    try:
        with change.connection.begin_nested():
            row = _locked(change, id_of(loop))
    except sa.exc.OperationalError as error:
        if not isinstance(error.orig, psycopg.errors.SerializationFailure):
            raise
        # Under REPEATABLE READ, a loop that has changed since the snapshot cannot be locked.
        controls.require_not_frozen(loop)
        change.read_clock()
        job = Job(uuid4(), JobKind.TURN, id_of(loop), NO_ROW)
        lane = lane_of(loop.priority, loop.tenant, loop.agent)
        change.runtime.enqueue(change.writes, job, Placement(change.now, lane, is_due=True))
    else:
        controls.require_not_frozen(row)
        controls.require_awaited(change, row)
        if row.status.has_ended:
            tracing.begin_run(row)


def _loop_of(row: Message | ToolCall | McpSession) -> Loop:
    if loop := row.loop:
        return loop
    raise InvalidTransition(f"Loop {row.loop_id} was deleted, or its start was rolled back.")


def _locked(change: Change, loop_id: int) -> LoopRow:
    if loop := change.lock(loop_id):
        return loop
    raise InvalidTransition(f"Loop {loop_id} was deleted, or its start was rolled back.")
