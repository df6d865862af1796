"""One attempt at a tool call, from its claim to its commit."""

from __future__ import annotations

import logging
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

from flask_solidloop.agent import Delegation
from flask_solidloop.content import Content, attachments_of
from flask_solidloop.engine import call_transitions, faults, tool_endings, transitions
from flask_solidloop.engine.change import Change, Claim
from flask_solidloop.engine.contexts import Deferral, ToolContext
from flask_solidloop.engine.shift import Shift
from flask_solidloop.engine.step import Outcome, Step
from flask_solidloop.engine.targets import find_target
from flask_solidloop.engine.tool_run import ToolRun
from flask_solidloop.engine.wire import McpLog
from flask_solidloop.errors import ConfigurationError, Pause, Postpone, ToolError
from flask_solidloop.llm.arguments import parse_arguments
from flask_solidloop.mcp.results import result_content, tool_result
from flask_solidloop.mcp.servers import Policy
from flask_solidloop.mcp.tool import IfInterrupted
from flask_solidloop.mcp.transport import SessionState
from flask_solidloop.redaction import WireRecord
from flask_solidloop.store import sessions
from flask_solidloop.store.calls import CallRow
from flask_solidloop.store.host_session import has_written
from flask_solidloop.store.states import CallStatus, Reason
from flask_solidloop.store.transactions import is_passing

logger = logging.getLogger("flask_solidloop")

REMOTE_MARGIN = 2
"""Seconds. A remote call times out by itself, and more gently."""


class ToolStep(Step[CallRow]):
    def __init__(self, shift: Shift, claim: Claim) -> None:
        super().__init__(shift, claim)
        self.policy = Policy(self.allowed_seconds, False, None, True)
        self.mcp_log = McpLog(self.loop.id, tool_call_id=self.row.id)
        self.log: Callable[[WireRecord], None] = lambda record: None
        self.state: SessionState | None = None
        """The session's, after the call."""
        self.has_begun = False
        """The tool has been called, and may have had its effect."""
        self.tool_error: BaseException | None = None
        self.tool_run: ToolRun | None = None
        self.result: Content | None = None
        self._has_written = self._is_done = False

    def work(self) -> Outcome[CallRow]:
        if faults.subject_is_gone(self.agent):
            return tool_endings.halting(self, Reason.SUBJECT_DELETED, faults.SUBJECT_IS_GONE)
        ctx = ToolContext(self)
        arguments = self._checked_arguments(ctx)
        server, tool = self.target.server, self.target.tool
        if not self.row.approved and server._needs_approval(tool, deepcopy(arguments), ctx):
            return tool_endings.parking(self, CallStatus.AWAITING_APPROVAL)
        if self.row.in_doubt and self.if_interrupted != "retry":
            return tool_endings.in_doubt(self, "The call was interrupted.")

        stack = self.runtime.tool_middlewares._copy()
        self.agent.configure_tool_middlewares(stack)
        self.tool_run = run = ToolRun(self, ctx, arguments)
        try:
            stack._run(run)
            outcome = self._of_result(run)
        except Deferral as deferral:
            outcome = tool_endings.parking(self, CallStatus.DEFERRED, deferral.timeout)
        except Delegation as delegation:
            outcome = tool_endings.delegating(self, delegation)
        except Pause as pause:
            if run.result is None:
                raise
            outcome = tool_endings.then_pausing(self._of_result(run), pause.why)
        self._is_done = True
        self._has_written = has_written(self.session)
        return outcome

    def _checked_arguments(self, ctx: ToolContext) -> dict[str, Any]:
        call = self.row
        self.target = target = find_target(self.agent, self.claim.memory.sessions, call.name)
        self.mcp_log.session_ids[target.server.name] = target.session.id
        self.policy = target.server._policy(target.tool, ctx)
        margin = REMOTE_MARGIN if target.server._kind in ("http", "stdio") else 0
        self.deadline = self.started + self.policy.timeout + margin

        edited = call.edited_arguments
        arguments = parse_arguments(call.raw_arguments) if edited is None else deepcopy(edited)
        if arguments is None:
            raise ToolError("The call was not run: its arguments are not one whole JSON object.")
        if errors := target.server._argument_errors(target.tool, arguments, ctx):
            raise ToolError(errors)
        return arguments

    def _of_result(self, run: ToolRun) -> Outcome[CallRow]:
        if run.result is None:
            raise ConfigurationError(
                "The call has no result. A middleware calls call_next(run), or sets run.result."
            )
        result = run.result
        self.result = result if isinstance(result, str) else result_content(tool_result(result))
        status = CallStatus.FAILED if run.is_error else CallStatus.COMPLETED
        return partial(call_transitions.close, status=status, content=self.result)

    @property
    def if_interrupted(self) -> IfInterrupted:
        is_local = not hasattr(self, "target") or self.target.server._kind == "in_process"
        usual: IfInterrupted = "retry" if is_local or self.policy.repeatable else "report"
        return self.policy.if_interrupted or ("ask" if self.row.approved else usual)

    def after(self, error: BaseException) -> Outcome[CallRow]:
        # What fails once the tool has returned is its own writes: a deferred constraint, say.
        if self._is_done or isinstance(error, ToolError | Pause | Postpone) or is_passing(error):
            self._is_done = self._has_written = False
            return tool_endings.of_error(self, error)
        if not self.cancelled:
            logger.error("The call of %s failed", self.row.name, exc_info=error)
        return tool_endings.halting(self, faults.reason_for(error), faults.describe(error))

    def after_rollback(self, outcome: Outcome[CallRow], error: Exception) -> Outcome[CallRow]:
        if not self._has_written:
            return outcome
        self.controls[:] = self._sent()
        return self.after(error)

    def record(self, change: Change, *, late: bool) -> None:
        loop, seconds = change.loops[self.loop.id], self.elapsed
        stored = attachments_of(self.result) if self.result and self._is_done and not late else ()
        self.mcp_log.write(change.connection, stored)
        if self.state and self.state != self.target.session.state:
            sessions.save_state(change.connection, self.target.session.id, self.state)
            loop.briefed_at = loop.briefed_at and change.now
        if not late and (call := self.find(change)):
            self._count_time(change, call, seconds)

    def find(self, change: Change) -> CallRow | None:
        change.recall(self.claim)
        return change.open_call(change.loops[self.loop.id], self.row.id)

    def release(self) -> None:
        super().release()
        self.tool_run = None

    def overrun(self, change: Change, call: CallRow) -> None:
        self._count_time(change, call, self.elapsed)
        tool_endings.timed_out(self)(change, call)

    def hand_back(self, change: Change, call: CallRow) -> None:
        tool_endings.putting_back(self, "Its worker shut down.")(change, call)

    def _count_time(self, change: Change, call: CallRow, seconds: float) -> None:
        loop = change.loops[call.loop_id]
        call.duration = (call.duration or 0) + seconds
        loop.tool_seconds += seconds
        transitions.spend(change, loop, transitions.Spending(seconds))
