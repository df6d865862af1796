"""What a tool middleware is given."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from flask_solidloop.mcp.context import CallContext

if TYPE_CHECKING:
    from flask_solidloop.engine.steps.tool.step import ToolStep
    from flask_solidloop.store.models import Loop, ToolCall


class ToolRun:
    """One attempt at a call. Change `arguments` before `call_next(run)`, and `result` after it."""

    def __init__(self, step: ToolStep, ctx: CallContext, arguments: dict[str, Any]) -> None:
        self.agent: Any = step.agent
        self.ctx = ctx
        self.name = step.row.name
        self.arguments = arguments
        self.result: Any = None
        """Text, or a list of parts. To answer without the tool, set it to what one might return."""
        self.is_error = False
        self.is_replay = step.row.settlement is not None
        """The tool ran earlier. `call_next` gives its error, or the result that came later."""
        self._step = step

    def __repr__(self) -> str:
        return f"<ToolRun {self.name} of loop {self._step.loop.id}>"

    @property
    def loop(self) -> Loop:
        return self._step.agent.loop

    @property
    def tool_call(self) -> ToolCall:
        tool_call: ToolCall = self.ctx.tool_call
        return tool_call
