"""The built-in tool middleware, outermost first, and how a stack of it is run."""

from contextlib import nullcontext
from functools import partial

from flask_solidloop.engine.steps.base import EndStep
from flask_solidloop.engine.steps.call_context import Deferral
from flask_solidloop.engine.steps.tool import decide
from flask_solidloop.errors import Pause, ToolError
from flask_solidloop.mcp.client import Client
from flask_solidloop.mcp.methods import FAILURES
from flask_solidloop.mcp.protocol import Json
from flask_solidloop.mcp.results import result_content
from flask_solidloop.mcp.server_errors import McpError
from flask_solidloop.middleware.stack import Middleware, Next, Stack
from flask_solidloop.middleware.tool_run import ToolRun
from flask_solidloop.store.host_session import commit_keeping_rows, commits_as_savepoints


def error_handling(run: ToolRun, call_next: Next[ToolRun]) -> None:
    """Turns what the tool or its server raised into an error result, a retry, or a question."""
    step = run._step
    try:
        call_next(run)
    except FAILURES as error:
        if error is step.tool_error:
            raise EndStep(step.applying(decide.after_error(step.attempt, error))) from error
        raise


def event_logging(run: ToolRun, call_next: Next[ToolRun]) -> None:
    """Keeps what really went to the server and came back, for the wire log."""
    step = run._step
    if not run.is_replay:
        step.log = step.mcp_log.of(step.target.server.name)
    call_next(run)


def tool_execution(run: ToolRun, call_next: Next[ToolRun]) -> None:
    """Calls the tool. A replay gives the stored result, and drops what layers have written."""
    step = run._step
    if run.is_replay:
        step.roll_back()
    else:
        step.returned = _call_tool(run)
        step.protect_writes()
    _show_result(run)
    call_next(run)


def built_in() -> Stack[ToolRun]:
    return Stack(outer=[error_handling], inner=[event_logging, tool_execution])


def run_stack(stack: Stack[ToolRun], run: ToolRun) -> None:
    call_next: Next[ToolRun] = lambda run: None  # noqa: E731
    for layer in reversed(stack._layers):
        call_next = partial(_run_layer, layer, call_next)
    call_next(run)


def _run_layer(layer: Middleware[ToolRun], call_next: Next[ToolRun], run: ToolRun) -> None:
    """What a layer raises in place of a result becomes one here, so that outer layers see it."""
    step = run._step
    try:
        layer(run, call_next)
    except ToolError as error:
        if error is step.tool_error:
            raise
        step.drop_layer_writes()
        run.result, run.is_error = str(error), True
    except Pause as pause:
        if run.result is None:
            raise
        step.pause = pause.why
    except Deferral:
        if not run.is_replay:
            raise
        _show_result(run)  # This layer deferred the call, and here is what it waited for.


def _show_result(run: ToolRun) -> None:
    result = run._step.returned or {}
    run.result, run.is_error = result_content(result), result["isError"]


def _call_tool(run: ToolRun) -> Json:
    """What earlier layers wrote is committed first, to free the connection."""
    step, ctx = run._step, run.ctx
    target, session = step.target, step.session
    step.protection.close()  # A layer may call the tool twice.
    commit_keeping_rows(session)
    client = Client(target.server, ctx, step.log, step.state or target.session.state)
    had_begun, step.has_begun = step.has_begun, True  # First, for a thread that cancels just now.
    if step.cancelled:
        step.has_begun = had_begun
        raise EndStep(step.hand_back)
    step.returned = step.tool_error = None
    try:
        with commits_as_savepoints(session) if step.policy.atomic else nullcontext():
            result = client.call_tool(target.tool, run.arguments)
            if ctx._failure:
                raise ctx._failure
            session.flush()
    except FAILURES as error:
        # A toolset's own exception is the cause of the error that it answered with.
        step.tool_error = ctx._failure or error
        if isinstance(error, McpError) and not step.is_remote and not ctx._failure:
            step.tool_error = ToolError(str(error))  # Its `deliver` refused, in words for a caller.
        step.roll_back()
        raise step.tool_error from step.tool_error.__cause__
    finally:
        step.state = client.state
    return result | {"isError": result.get("isError") is True}
