"""One attempt at a tool call, from its claim to its commit."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

from flask_solidloop.agent import Delegation
from flask_solidloop.content import Content, attachments_of
from flask_solidloop.engine.runtime import failures
from flask_solidloop.engine.runtime.agent_settings import setting
from flask_solidloop.engine.state import call_transitions, starts, transitions
from flask_solidloop.engine.state.change import Change, Claim
from flask_solidloop.engine.steps.base import EndStep, Outcome, Step
from flask_solidloop.engine.steps.call_context import Deferral, ToolContext
from flask_solidloop.engine.steps.mcp_log import McpLog
from flask_solidloop.engine.steps.shift import Shift
from flask_solidloop.engine.steps.tool import decide, layers
from flask_solidloop.engine.steps.tool.decide import Attempt
from flask_solidloop.engine.steps.tool.lookup import find_target
from flask_solidloop.engine.steps.tool.outcome import ToolOutcome, apply
from flask_solidloop.errors import ConfigurationError, ToolError
from flask_solidloop.llm.arguments import as_text
from flask_solidloop.mcp.methods import FAILURES
from flask_solidloop.mcp.results import result_content, tool_result
from flask_solidloop.mcp.servers import Policy
from flask_solidloop.mcp.transport import SessionState
from flask_solidloop.middleware.tool_run import ToolRun
from flask_solidloop.redaction import WireRecord
from flask_solidloop.store.host_session import commits_as_savepoints, has_written
from flask_solidloop.store.queries import sessions
from flask_solidloop.store.queries.calls import CallRow
from flask_solidloop.store.states import CallStatus

logger = logging.getLogger("flask_solidloop")

REMOTE_MARGIN = 2
"""Seconds. A remote call times out by itself, and more gently."""


class ToolStep(Step[CallRow]):
    """For a call with a `settlement` it is a replay, which only shows that to the middleware."""

    def __init__(self, shift: Shift, claim: Claim) -> None:
        super().__init__(shift, claim)
        self.policy = Policy(self.allowed_seconds, False, None, False)
        self.is_remote, self.max_retries = False, 0
        self.mcp_log = McpLog(self.loop.id, tool_call_id=self.row.id)
        self.log: Callable[[WireRecord], None] = lambda record: None
        self.state: SessionState | None = None
        """The session's, after the call."""
        self.has_begun = False
        self.returned = self.row.settlement
        self.tool_error: BaseException | None = None
        self.pause: str | None = None
        """Why a middleware wants the loop paused once the result is recorded."""
        self.protection = ExitStack()
        """Holds the savepoint that keeps the tool's writes from a middleware's rollback."""
        self.tool_run: ToolRun | None = None
        self.result: Content | None = None
        self._has_written = self._is_done = False

    @property
    def attempt(self) -> Attempt:
        call = self.row
        return Attempt(
            call.name,
            self.policy,
            is_remote=self.is_remote,
            is_approved=call.approved,
            was_in_doubt=call.in_doubt,
            failures=call.failures,
            max_retries=self.max_retries,
            has_begun=self.has_begun,
            returned=self.returned,
            tool_error=self.tool_error,
        )

    def applying(self, outcome: ToolOutcome) -> Outcome[CallRow]:
        return partial(apply, replace(outcome, was_attempt=self.has_begun))

    def work(self) -> Outcome[CallRow]:
        if failures.subject_is_gone(self.agent):
            return self.applying(decide.without_subject())
        ctx = ToolContext(self)
        if not self.row.settlement and (outcome := self._admit(ctx)):
            return self.applying(outcome)
        outcome = self._run_middleware(ctx)
        self._is_done = True
        self._has_written = has_written(self.session)
        return self.applying(outcome)

    def _admit(self, ctx: ToolContext) -> ToolOutcome | None:
        """The outcome of a call that may not run now, or `None` if it may."""
        call = self.row
        try:
            arguments = self._checked_arguments(ctx)
        except ToolError as error:
            if call.approved:
                return decide.needing_approval_again(self.attempt, str(error))
            raise
        server, tool = self.target.server, self.target.tool
        if not call.approved and server._needs_approval(tool, deepcopy(arguments), ctx):
            filled = as_text(server._with_defaults(tool, arguments, ctx))
            return ToolOutcome(CallStatus.AWAITING_APPROVAL, arguments=filled)
        if call.in_doubt and not self.attempt.may_repeat:
            return decide.unknown(self.attempt, "The call was interrupted.")
        if call.filled_arguments:
            today = server._with_defaults(tool, arguments, ctx)
            if today != arguments:
                why = "The tool has new defaults."
                return decide.needing_approval_again(self.attempt, why, as_text(today))
        return None

    def _checked_arguments(self, ctx: ToolContext) -> dict[str, Any]:
        call = self.row
        self.target = target = find_target(self.agent, self.claim.memory.sessions, call.name)
        server, tool = target.server, target.tool
        self.mcp_log.session_ids[server.name] = target.session.id
        self.policy, self.is_remote = server._policy(tool, ctx), server._kind != "in_process"
        self.max_retries = setting(self.agent, "max_retries") if self.is_remote else 0
        margin = REMOTE_MARGIN if server._kind in ("http", "stdio") else 0
        self.deadline = self.started + self.policy.timeout + margin

        if call.approved and not self.is_remote and server._local(tool, ctx) is None:
            raise ToolError(f"There is no tool {call.name!r} any more.")
        if (arguments := call.arguments) is None:
            raise ToolError("The call was not run: its arguments are not one whole JSON object.")
        if errors := server._argument_errors(tool, arguments, ctx):
            raise ToolError(errors)
        return arguments

    def _run_middleware(self, ctx: ToolContext) -> ToolOutcome:
        stack = self.runtime.tool_middlewares._copy()
        self.agent.configure_tool_middlewares(stack)
        self.tool_run = run = ToolRun(self, ctx, self.row.arguments or {})
        with self.protection:
            try:
                layers.run_stack(stack, run)
                return replace(self._outcome_of(run), pause=self.pause)
            except Deferral as deferral:
                return decide.deferring(self.attempt, deferral.timeout)
            except Delegation as delegation:
                starts.require_registered(self.runtime, delegation.agent)
                return decide.delegating(delegation, len(self.loop.ancestors))
            except FAILURES as error:
                if not self.returned or isinstance(error, EndStep):
                    raise
                self.drop_layer_writes()
                self.error = error
                return self._logged(decide.after_host_error(self.attempt, error), error)

    def _outcome_of(self, run: ToolRun) -> ToolOutcome:
        if run.result is None:
            raise ConfigurationError(
                "The call has no result. A middleware calls call_next(run), or sets run.result."
            )
        result = run.result
        self.result = result if isinstance(result, str) else result_content(tool_result(result))
        return decide.after_result(self.attempt, self.result, run.is_error)

    def protect_writes(self) -> None:
        """From here on, a middleware's rollback or failure undoes only its own writes."""
        if call_transitions.has_middleware(self.runtime, self.loop.agent):
            self.protection.enter_context(commits_as_savepoints(self.session))

    def drop_layer_writes(self) -> None:
        if self.has_begun and self.returned:
            self.session.rollback()  # To the savepoint of `protect_writes`.
        else:
            self.roll_back()

    def after(self, error: BaseException) -> Outcome[CallRow]:
        # The transaction has been rolled back, and a result does not outlast its writes.
        was_done, self.returned = self._is_done, self.row.settlement
        self._is_done = self._has_written = False
        if was_done and self.has_begun:  # Its own writes failed: a deferred constraint, say.
            return self.applying(decide.after_error(self.attempt, error))
        outcome = decide.after_host_error(self.attempt, error)
        return self.applying(self._logged(outcome, error))

    def _logged(self, outcome: ToolOutcome, error: BaseException) -> ToolOutcome:
        if outcome.halt and not self.cancelled:
            logger.error("The call of %s failed", self.row.name, exc_info=error)
        return outcome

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
        self._note_interruption(change, call)
        if call.settlement:
            error = TimeoutError(f"The tool middleware took over {self.allowed_seconds:g} s.")
            outcome = decide.halting(self.attempt, error)
        else:
            outcome = decide.after_timeout(self.attempt)
        self.applying(outcome)(change, call)

    def hand_back(self, change: Change, call: CallRow) -> None:
        self._note_interruption(change, call)
        self.applying(decide.interrupted(self.attempt, "Its worker shut down."))(change, call)

    def _note_interruption(self, change: Change, call: CallRow) -> None:
        if self.has_begun and self.is_remote and not self.policy.read_only:
            call_transitions.note_interruption(change, call)

    def _count_time(self, change: Change, call: CallRow, seconds: float) -> None:
        loop = change.loops[call.loop_id]
        call.duration = (call.duration or 0) + seconds
        loop.tool_seconds += seconds
        transitions.spend(change, loop, transitions.Spending(seconds))
