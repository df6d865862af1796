"""The built-in middleware of a tool call, and how a stack of it is run."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from flask_solidloop.content import Content
from flask_solidloop.delegation import Delegation
from flask_solidloop.engine.state import starts
from flask_solidloop.engine.steps.base import ClaimLost, EndStep, Step
from flask_solidloop.engine.steps.call_context import Deferral
from flask_solidloop.engine.steps.mcp_log import McpLog
from flask_solidloop.engine.steps.tool import decide
from flask_solidloop.engine.steps.tool.lookup import FoundTool
from flask_solidloop.engine.steps.tool.outcome import ToolOutcome
from flask_solidloop.errors import ConfigurationError, Pause, ToolError
from flask_solidloop.mcp.client import Client
from flask_solidloop.mcp.context import dispatch_state
from flask_solidloop.mcp.methods import FAILURES
from flask_solidloop.mcp.protocol import Json
from flask_solidloop.mcp.questions import Asking
from flask_solidloop.mcp.results import result_content, tool_result
from flask_solidloop.mcp.server_errors import McpError
from flask_solidloop.mcp.transport import SessionState
from flask_solidloop.middleware.stack import (
    Middleware,
    Next,
    Stack,
    bind,
    call_layers,
    has_host_layers,
)
from flask_solidloop.middleware.tool_run import ToolRun
from flask_solidloop.redaction import WireRecord
from flask_solidloop.store.host_session import commit_keeping_rows, commits_as_savepoints
from flask_solidloop.store.queries.rows import CallRow
from flask_solidloop.store.states import CallStatus


def default_stack() -> Stack[ToolRun]:
    """The names of the layers in `ToolLayers`. `use` adds the host's between the two groups."""
    return Stack(outer=["error_handling"], inner=["event_logging", "tool_execution"])


class ToolLayers:
    """Runs one call's stack. The built-in layers are its methods, outermost first."""

    def __init__(
        self,
        step: Step[CallRow, Any],
        stack: Stack[ToolRun],
        attempt: decide.Attempt,
        found: FoundTool | None,
        mcp_log: McpLog,
    ) -> None:
        """`found` is `None` in a replay, which shows the layers a stored result."""
        self.step, self.stack, self.attempt = step, stack, attempt
        self.found, self.mcp_log = found, mcp_log
        self.result: Content | None = None
        """What the model is to be told."""
        self.session_state: SessionState | None = None
        """That of the MCP session, after the call."""
        self._pause: str | None = None
        self._log: Callable[[WireRecord], None] = lambda record: None
        self._savepoint = ExitStack()
        """Keeps the tool's writes from a layer's rollback, once the tool has returned."""

    def run(self, run: ToolRun) -> ToolOutcome:
        attempt = self.attempt
        with self._savepoint:
            try:
                call_layers([partial(self._guard, each) for each in bind(self.stack, self)], run)
                self.result = _content_of(run)
                outcome = decide.after_result(attempt, self.result, run.is_error)
                return replace(outcome, pause=self._pause)
            except Deferral as deferral:
                return decide.deferring(attempt, deferral.timeout, deferral.otherwise)
            except Asking as asking:
                self._savepoint.close()
                self.step.roll_back()
                status = CallStatus.AWAITING_ANSWER
                return ToolOutcome(status, asking=asking, timeout=asking.timeout)
            except Delegation as delegation:
                starts.require_registered(self.step.runtime, delegation.to.agent)
                return decide.delegating(delegation, len(self.step.loop.ancestors))
            except FAILURES as error:
                if not attempt.tool_result or isinstance(error, EndStep | ClaimLost):
                    raise
                self._drop_layer_writes()
                self.step.error = error
                return decide.after_host_error(attempt, error)

    def error_handling(self, run: ToolRun, call_next: Next[ToolRun]) -> None:
        """Turn what the tool or its server raised into an error result, a retry or a question."""
        try:
            call_next(run)
        except FAILURES as error:
            if error is self.attempt.tool_error:
                raise EndStep(decide.after_error(self.attempt, error)) from error
            raise

    def event_logging(self, run: ToolRun, call_next: Next[ToolRun]) -> None:
        """Keep what really went to the server and came back, for the wire log."""
        if self.found:
            self._log = self.mcp_log.recorder(self.found.server.name)
        call_next(run)

    def tool_execution(self, run: ToolRun, call_next: Next[ToolRun]) -> None:
        """Call the tool. A replay gives the stored result, and drops what layers have written."""
        if self.found:
            self.attempt.tool_result = self._call_tool(self.found, run)
            if has_host_layers(self.stack):
                self._savepoint.enter_context(commits_as_savepoints(self.step.session))
        else:
            self.step.roll_back()
        self._show_result(run)
        call_next(run)

    def _call_tool(self, found: FoundTool, run: ToolRun) -> Json:
        """What earlier layers wrote is committed first, to free the connection."""
        ctx, session = run.ctx, self.step.session
        self._savepoint.close()  # A layer may call the tool twice.
        commit_keeping_rows(session)
        client = Client(found.server, ctx, self._log, self.session_state or found.session.state)
        with self.step.runtime.context_of(self.step.agent):  # After the commit, for a SET LOCAL.
            return self._send_call(client, found, run)

    def _send_call(self, client: Client, found: FoundTool, run: ToolRun) -> Json:
        attempt, session, state = self.attempt, self.step.session, dispatch_state(run.ctx)
        # Set before the check, for a thread that cancels the step just now.
        was_called, attempt.was_called = attempt.was_called, True
        if self.step.cancelled:
            attempt.was_called = was_called
            raise ClaimLost
        attempt.tool_result = attempt.tool_error = None
        state.answers, state.questions_asked = self.step.row.answers or [], 0
        try:
            with commits_as_savepoints(session) if attempt.policy.atomic else nullcontext():
                result = client.call_tool(found.tool, run.arguments)
                if failure := state.failure:
                    raise failure
                session.flush()
        except FAILURES as error:
            # A toolset's own exception is the cause of the error that it answered with.
            failure = state.failure
            attempt.tool_error = failure or error
            if isinstance(error, McpError) and not attempt.is_remote and not failure:
                attempt.tool_error = ToolError(str(error))  # The toolset refused the request.
            self.step.roll_back()
            raise attempt.tool_error from attempt.tool_error.__cause__
        finally:
            self.session_state, state.answers = client.state, None
        return result | {"isError": result.get("isError") is True}

    def _guard(self, layer: Middleware[ToolRun], run: ToolRun, call_next: Next[ToolRun]) -> None:
        """Call a layer. What it raises in place of a result becomes one, for the outer layers."""
        try:
            layer(run, call_next)
        except ToolError as error:
            if error is self.attempt.tool_error:
                raise
            self._drop_layer_writes()
            run.result, run.is_error = str(error), True
        except Pause as pause:
            if run.result is None:
                raise
            self._pause = pause.why
        except Deferral:
            if not run.is_replay:
                raise
            self._show_result(run)  # This layer deferred the call, and here is what it waited for.

    def _show_result(self, run: ToolRun) -> None:
        result = self.attempt.tool_result or {}
        run.result, run.is_error = result_content(result), result["isError"]

    def _drop_layer_writes(self) -> None:
        if self.attempt.was_called and self.attempt.tool_result:
            self.step.session.rollback()  # To `_savepoint`.
        else:
            self.step.roll_back()


def _content_of(run: ToolRun) -> Content:
    if run.result is None:
        raise ConfigurationError(
            "The call has no result. A middleware calls call_next(run), or sets run.result."
        )
    return run.result if isinstance(run.result, str) else result_content(tool_result(run.result))
