"""Decides whether a tool call may run now: by its arguments, its approval and earlier attempts."""

from copy import deepcopy
from typing import Any

from flask_solidloop.engine.steps.tool import decide
from flask_solidloop.engine.steps.tool.lookup import FoundTool
from flask_solidloop.engine.steps.tool.outcome import ToolOutcome
from flask_solidloop.errors import ToolError
from flask_solidloop.llm.arguments import as_text
from flask_solidloop.mcp.context import CallContext
from flask_solidloop.store.queries.rows import CallRow
from flask_solidloop.store.states import CallStatus


def refusal(
    call: CallRow, found: FoundTool, attempt: decide.Attempt, ctx: CallContext
) -> ToolOutcome | None:
    """The outcome of a call that may not run now, or `None` if it may."""
    server, tool = found.server, found.tool
    try:
        arguments = _checked_arguments(call, found, ctx)
    except ToolError as error:
        return decide.after_invalid_call(attempt, error)
    if not call.approved and server.needs_approval(tool, deepcopy(arguments), ctx):
        filled = as_text(server.with_defaults(tool, arguments, ctx))
        return ToolOutcome(CallStatus.AWAITING_APPROVAL, arguments=filled)
    if call.in_doubt and not attempt.may_repeat:
        return decide.unknown_outcome(attempt, "The call was interrupted.")
    if call.filled_arguments and (today := server.with_defaults(tool, arguments, ctx)) != arguments:
        return decide.needing_approval_again(attempt, "The tool has new defaults.", as_text(today))
    return None


def _checked_arguments(call: CallRow, found: FoundTool, ctx: CallContext) -> dict[str, Any]:
    server, tool = found.server, found.tool
    if call.approved and server.kind == "in_process" and server.local_tool(tool, ctx) is None:
        raise ToolError(f"There is no tool {call.name!r} any more.")
    if (arguments := call.arguments) is None:
        raise ToolError("The call was not run: its arguments are not one whole JSON object.")
    if errors := server.argument_errors(tool, arguments, ctx):
        raise ToolError(errors)
    return arguments
