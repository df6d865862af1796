"""The built-in tool middleware, outermost first."""

from contextlib import nullcontext

from flask_solidloop.engine import tool_endings
from flask_solidloop.engine.middleware import Next, Stack
from flask_solidloop.engine.step import Verdict
from flask_solidloop.engine.tool_run import ToolRun
from flask_solidloop.errors import ToolError
from flask_solidloop.mcp.client import Client
from flask_solidloop.mcp.faults import McpError, McpFault
from flask_solidloop.mcp.methods import FAILURES
from flask_solidloop.mcp.results import result_content
from flask_solidloop.store.host_session import commit_keeping_rows, commits_as_savepoints


def error_handling(run: ToolRun, call_next: Next[ToolRun]) -> None:
    """Turns what the tool or its server raised into an error result, a retry, or a question."""
    try:
        call_next(run)
    except FAILURES as error:
        if error is run._step.tool_error or isinstance(error, ToolError | McpFault):
            raise Verdict(tool_endings.of_error(run._step, error)) from error
        raise


def event_logging(run: ToolRun, call_next: Next[ToolRun]) -> None:
    """Keeps what really went to the server and came back, for the wire log."""
    step = run._step
    step.log = step.mcp_log.of(step.target.server.name)
    call_next(run)


def tool_execution(run: ToolRun, call_next: Next[ToolRun]) -> None:
    """Calls the tool. What earlier layers wrote is committed, to free the connection."""
    step, ctx = run._step, run.ctx
    target, session = step.target, step.session
    commit_keeping_rows(session)
    client = Client(target.server, ctx, step.log, step.state or target.session.state)
    had_begun, step.has_begun = step.has_begun, True  # First, for a thread that cancels just now.
    if step.cancelled:
        step.has_begun = had_begun
        raise Verdict(step.hand_back)
    try:
        with commits_as_savepoints(session) if step.policy.atomic else nullcontext():
            result = client.call_tool(target.tool, run.arguments)
            if ctx._failure:
                raise ctx._failure
            session.flush()
    except FAILURES as error:
        # A toolset's own exception is the cause of the error that it answered with.
        step.tool_error = ctx._failure or error
        if isinstance(error, McpError) and target.server._kind == "in_process" and not ctx._failure:
            step.tool_error = ToolError(str(error))  # Its `deliver` refused, in words for a caller.
        step.roll_back()
        raise step.tool_error from step.tool_error.__cause__
    finally:
        step.state = client.state
    run.result, run.is_error = result_content(result), result.get("isError") is True
    call_next(run)


def built_in() -> Stack[ToolRun]:
    return Stack(outer=[error_handling], inner=[event_logging, tool_execution])
