"""What a tool middleware is given."""

from dataclasses import dataclass
from typing import Any, cast

from flask_solidloop.mcp.context import CallContext
from flask_solidloop.store.models import Loop, ToolCall


@dataclass(eq=False, repr=False)
class ToolRun:
    """One attempt at a call. Change `arguments` before `call_next(run)`, and `result` after it."""

    agent: Any
    """The instance of your `Agent` for this step."""
    ctx: CallContext
    name: str
    """The tool's name, as the model called it."""
    arguments: dict[str, Any]
    is_replay: bool
    """The tool ran earlier. `call_next` gives its error, or the result that came later."""
    result: Any = None
    """Text, or a list of parts. To answer without the tool, set it to what one might return."""
    is_error: bool = False

    def __repr__(self) -> str:
        return f"<ToolRun {self.name}>"

    @property
    def loop(self) -> Loop:
        """The loop that made the call."""
        loop: Loop = self.agent.loop
        return loop

    @property
    def tool_call(self) -> ToolCall:
        """The call's row."""
        return cast(ToolCall, self.ctx.tool_call)
