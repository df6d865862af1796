"""One attempt at a tool call, from its claim to its commit."""

from copy import copy
from dataclasses import replace

from flask_solidloop.agent import subject_is_deleted
from flask_solidloop.content import attachments_of, storable
from flask_solidloop.engine.runtime.agent_settings import setting
from flask_solidloop.engine.runtime.logs import logger
from flask_solidloop.engine.state import transitions
from flask_solidloop.engine.state.change import Change
from flask_solidloop.engine.steps.base import Step
from flask_solidloop.engine.steps.call_context import ToolContext
from flask_solidloop.engine.steps.mcp_log import McpLog
from flask_solidloop.engine.steps.tool import admission, decide
from flask_solidloop.engine.steps.tool.layers import ToolLayers
from flask_solidloop.engine.steps.tool.lookup import FoundTool, find_tool
from flask_solidloop.engine.steps.tool.outcome import ToolOutcome, apply_outcome
from flask_solidloop.engine.throttling.capacity import Amount
from flask_solidloop.engine.throttling.reservations import OverLimit, Reservation
from flask_solidloop.errors import ToolError
from flask_solidloop.mcp.tool import Policy
from flask_solidloop.middleware.tool_run import ToolRun
from flask_solidloop.store.host_session import has_written
from flask_solidloop.store.queries import sessions
from flask_solidloop.store.queries.rows import CallRow, LoopRow
from flask_solidloop.store.states import CallStatus

REMOTE_MARGIN = 2
"""Seconds past a remote call's timeout. The client ends such a call itself, with no lost thread."""


class ToolStep(Step[CallRow, ToolOutcome]):
    """For a call with a `settlement` it is a replay, which only shows that to the middleware."""

    tool_run: ToolRun | None = None
    layers: ToolLayers | None = None
    _approval_timeout: float | None = None
    _has_finished = _has_written = False
    """Whether the layers have ended in an outcome, and whether that comes with database writes."""

    def prepare(self) -> None:
        call = self.row
        self.attempt = decide.Attempt(
            call.name,
            Policy(self.default_timeout, False, None, False),
            is_approved=call.approved,
            was_in_doubt=call.in_doubt,
            failures=call.failures,
            tool_result=call.settlement,
        )
        self._mcp_log = McpLog(self.loop.id, tool_call_id=call.id)

    def work(self) -> ToolOutcome:
        if subject_is_deleted(self.agent):
            return decide.without_subject()
        if self.row.is_answer:  # A held answer has been approved.
            return ToolOutcome(CallStatus.COMPLETED, in_doubt=False)
        self._approval_timeout = setting(self.agent, "approval_timeout")
        call, ctx, found = self.row, ToolContext(self), None
        if not call.settlement:
            with self.runtime.context_of(self.agent):
                try:
                    found = self._find_tool(ctx)
                except ToolError as error:
                    return decide.after_invalid_call(self.attempt, error)
                if refusal := admission.refusal(call, self.loop.tenant, found, self.attempt, ctx):
                    return refusal

        stack = copy(self.runtime.tool_middlewares)
        self.agent.configure_tool_middlewares(stack)
        self.layers = ToolLayers(self, stack, self.attempt, found, self._mcp_log)
        self.tool_run = ToolRun(self.agent, ctx, call.name, call.arguments or {}, found is None)
        reservation = Reservation(self.runtime, self.claim.token)
        try:
            reservation.take(self.attempt.policy.limits, self.claim.woken_from)
        except OverLimit as refused:
            return ToolOutcome(CallStatus.PENDING, waitlist=refused.waitlist)
        try:
            outcome = self.layers.run(self.tool_run)
        finally:
            reservation.settle(Amount(requests=int(self.attempt.was_called)))
        self._has_finished = True
        self._has_written = has_written(self.session)
        return self._logged(outcome, self.error)

    def _find_tool(self, ctx: ToolContext) -> FoundTool:
        """Look the tool up, and note its policy and its timeout."""
        found = find_tool(self.agent, self.claim.history.sessions, self.row.name)
        attempt, server = self.attempt, found.server
        self._mcp_log.session_ids[server.name] = found.session.id
        attempt.policy = server.policy(found.tool, ctx)
        attempt.is_remote = server.kind != "in_process"
        attempt.max_retries = setting(self.agent, "max_retries") if attempt.is_remote else 0
        margin = REMOTE_MARGIN if server.kind in ("http", "stdio") else 0
        self.deadline = self.started + attempt.policy.timeout + margin
        return found

    def apply(self, change: Change, row: CallRow, outcome: ToolOutcome) -> None:
        outcome = replace(outcome, was_attempt=self.attempt.was_called and not outcome.asking)
        if outcome.status is CallStatus.AWAITING_APPROVAL:
            outcome = replace(outcome, timeout=self._approval_timeout)
        if row.has_key and outcome.status is CallStatus.COMPLETED and self.attempt.has_failed:
            outcome = replace(outcome, in_doubt=True)  # The success is a middleware's word alone.
        row.read_only |= self.attempt.policy.read_only
        apply_outcome(change, row, outcome, self.elapsed)

    def record(self, change: Change, loop: LoopRow, *, late: bool) -> None:
        """Write the wire log, and the MCP session's state if the call has changed it."""
        layers = self.layers
        result = layers.result if layers and self._has_finished and not late else None
        closes = self.outcome.status is CallStatus.COMPLETED and self.row.edited_arguments is None
        results = (
            [(self.row.position, storable(result))] if closes and isinstance(result, str) else []
        )
        self._mcp_log.write(change.writes, attachments_of(result or ""), results)
        if layers and layers.found and layers.session_state:
            session, state = layers.found.session, layers.session_state
            if state != session.state:
                sessions.save_state(change.connection, session.id, state)
                transitions.mark_sessions_changed(change, loop)

    def after_error(self, error: BaseException) -> ToolOutcome:
        # The transaction has been rolled back, and a result does not outlast its writes.
        had_finished, self.attempt.tool_result = self._has_finished, self.row.settlement
        self._has_finished = self._has_written = False
        if had_finished and self.attempt.was_called:  # Its writes failed: a deferred constraint.
            return decide.after_error(self.attempt, error)
        return self._logged(decide.after_host_error(self.attempt, error), error)

    def after_lost_commit(self, outcome: ToolOutcome, error: Exception) -> ToolOutcome:
        if not self._has_written:
            return outcome
        self.roll_back()
        return self.after_error(error)

    def after_timeout(self) -> ToolOutcome:
        if self.row.settlement:
            error = TimeoutError(f"The tool middleware took over {self.default_timeout:g} s.")
            return decide.failing_loop(self.attempt, error)
        return decide.cut_off(self.attempt, decide.after_timeout(self.attempt))

    def after_shutdown(self) -> ToolOutcome:
        outcome = decide.interrupted(self.attempt, "Its worker shut down.")
        return decide.cut_off(self.attempt, outcome)

    def release(self) -> None:
        super().release()
        self.tool_run = self.layers = None

    def _logged(self, outcome: ToolOutcome, error: BaseException | None) -> ToolOutcome:
        if outcome.failure and not self.cancelled:
            logger.error("The call of %s failed", self.row.name, exc_info=error)
        return outcome
