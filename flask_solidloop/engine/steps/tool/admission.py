"""Decides whether a tool call may run now: by its arguments, key, approval and earlier attempts."""

from copy import deepcopy
from dataclasses import replace
from typing import Any

from flask_solidloop.engine.state import business_keys
from flask_solidloop.engine.steps.tool import decide
from flask_solidloop.engine.steps.tool.key_request import KeyRequest
from flask_solidloop.engine.steps.tool.lookup import FoundTool
from flask_solidloop.engine.steps.tool.outcome import ToolOutcome
from flask_solidloop.errors import ToolError
from flask_solidloop.llm.arguments import as_text
from flask_solidloop.mcp.context import CallContext
from flask_solidloop.mcp.tool import business_key_of, preview_of
from flask_solidloop.store.queries.rows import CallRow
from flask_solidloop.store.states import CallStatus


def refusal(
    call: CallRow, tenant: str | None, found: FoundTool, attempt: decide.Attempt, ctx: CallContext
) -> ToolOutcome | None:
    """The outcome of a call that may not run now, or `None` if it may."""
    server, tool = found.server, found.tool
    try:
        arguments = _checked_arguments(call, found, ctx)
    except ToolError as error:
        return decide.after_invalid_call(attempt, error)
    local = server.local_tool(tool, ctx)

    def preview() -> str | None:
        return preview_of(local, deepcopy(arguments), ctx) if local else None

    # A call that may have had its effect keeps the key that it had then. In its first attempt, any
    # doubt is about an earlier call with that key.
    is_first = call.attempts == 1
    may_take_key = is_first or not business_keys.is_confirmed(call)
    own = replace(attempt, was_in_doubt=False) if call.has_key and is_first else attempt
    if local and may_take_key and (named := business_key_of(local, deepcopy(arguments), ctx)):
        key = business_keys.digest_of(tenant, named)
        if not call.has_key or key != call.idempotency_key:
            return ToolOutcome(CallStatus.PENDING, key=KeyRequest(key, attempt.may_repeat))
    if not call.approved and server.needs_approval(tool, deepcopy(arguments), ctx):
        filled = as_text(server.with_defaults(tool, arguments, ctx))
        return ToolOutcome(CallStatus.AWAITING_APPROVAL, arguments=filled, preview=preview())
    if call.in_doubt and not attempt.may_repeat:
        return decide.unknown_outcome(attempt, "The call was interrupted.")
    if call.filled_arguments and (today := server.with_defaults(tool, arguments, ctx)) != arguments:
        again = decide.needing_approval_again(own, "The tool has new defaults.", as_text(today))
        return replace(again, preview=preview())
    if call.approved and (text := preview()) not in (None, call.preview):
        again = decide.needing_approval_again(own, "Its preview has changed.")
        return replace(again, preview=text)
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
