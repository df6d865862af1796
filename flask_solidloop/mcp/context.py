"""What a tool knows about the call that it is serving."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn
from uuid import uuid4

from flask_solidloop.errors import ToolError

if TYPE_CHECKING:
    from flask_solidloop.agent import Agent
    from flask_solidloop.store.models import Loop, ToolCall


class CallContext:
    """Tells a tool, prompt or resource who is calling. Annotate a parameter with it to get it.

    Make one yourself only to call such a function directly, as in a test.

    Args:
        principal: Who is calling.
        idempotency_key: By default a new UUID.
        attempt: Which try at the call this is, from 1.
    """

    principal: Any
    """Who is calling: an agent's `mcp_principal`, or what the blueprint's `auth` returned."""
    idempotency_key: str
    """The same on every attempt at one call. Hand it to whatever must not happen twice."""
    attempt: int
    session_id: str | None = None
    """The caller's MCP session, if it has one: see `Toolset.on_initialize`."""

    def __init__(
        self, *, principal: Any = None, idempotency_key: str | None = None, attempt: int = 1
    ) -> None:
        self.principal = principal
        self.idempotency_key = idempotency_key or str(uuid4())
        self.attempt = attempt
        self._dispatch = DispatchState()

    @property
    def agent(self) -> Agent[Any, Any] | None:
        """The calling `Agent`; `None` for an outside caller."""
        return None

    @property
    def loop(self) -> Loop | None:
        """The calling `Loop`; `None` for an outside caller."""
        return None

    @property
    def tool_call(self) -> ToolCall | None:
        """This `ToolCall`; `None` for an outside caller."""
        return None

    @property
    def cancelled(self) -> bool:
        """Whether nobody waits for the result any more. A long tool should check it."""
        return False

    def defer(self, timeout: float | None = None) -> NoReturn:
        """Leave the tool, and have the call wait for `tool_call.complete()` or `.fail()`.

        The tool's writes commit, and no thread is held. After `timeout` seconds the call's outcome
        counts as unknown.
        """
        raise ToolError(
            "This tool answers later, and the call of an outside caller cannot be deferred. "
            "Only an agent's loop can use it."
        )


@dataclass(slots=True)
class DispatchState:
    """What a toolset and the code that delivers to it tell each other, outside the message."""

    in_loop: bool = False
    """Whether the caller is a loop, which can wait for an approval or a deferred result."""
    addressee: object = None
    """The toolset whose approval rules the loop applies. It cannot see those of one behind it."""
    failure: BaseException | None = None
    """What the tool raised. Whoever holds the transaction reads it, and rolls back."""
    tokens_for: Callable[[Any], Any] | None = None
    """Gives the `TokenSource` of the caller's principal for a `ProtectedServer`."""


def dispatch_state(ctx: CallContext) -> DispatchState:
    return ctx._dispatch
