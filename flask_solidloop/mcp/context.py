"""What a tool knows about the call that it is serving."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar, overload
from uuid import uuid4

from flask_solidloop.errors import ToolError
from flask_solidloop.limits import check_amount, in_seconds
from flask_solidloop.mcp.questions import Asking, CannotAsk, answer_to

if TYPE_CHECKING:
    from flask_solidloop.agent import Agent
    from flask_solidloop.store.models import Loop, ToolCall

T = TypeVar("T")
NO_RESULT: Any = ...
"""The default of `otherwise`, since `None` is a result too."""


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

    @overload
    def ask(self, message: str, *, timeout: float | timedelta | None = None) -> str: ...
    @overload
    def ask(
        self, message: str, type: type[T], *, timeout: float | timedelta | None = None
    ) -> T: ...
    @overload
    def ask(self, message: str, type: Any, *, timeout: float | timedelta | None = None) -> Any: ...
    def ask(
        self, message: str, type: Any = str, *, timeout: float | timedelta | None = None
    ) -> Any:
        """Ask the user, and return the answer. Raises `Unanswered` if none comes.

        The call waits with its writes rolled back and no thread held. Then the tool runs again
        from the top, so ask before you do anything that must not happen twice.

        Args:
            message: The question. If it differs on the next run, it is asked anew.
            type: What the answer must be: `str`, `bool`, a `Literal` or a Pydantic model.
            timeout: Seconds to wait for it.
        """
        state, seconds = self._dispatch, in_seconds(timeout)
        check_amount("The timeout of ask()", seconds, optional=True)
        if state.answers is None:
            raise CannotAsk("This tool has to ask the user, and this caller cannot be asked.")
        state.questions_asked += 1
        try:
            return answer_to(message, type, seconds, state.answers, state.questions_asked - 1)
        except Asking as asking:
            if not (given := state.early_answer and state.early_answer(asking)):
                raise
        state.answers = [given]
        return answer_to(message, type, seconds, state.answers, 0)

    def progress(
        self, message: str, *, done: float | None = None, total: float | None = None
    ) -> None:
        """Tell whoever is watching how far the call has come. It is best effort.

        Args:
            message: What the tool is doing, for the user to read.
            done: How much of the work is done.
            total: How much there is in all.
        """

    def defer(
        self, timeout: float | timedelta | None = None, *, otherwise: Any = NO_RESULT
    ) -> NoReturn:
        """Leave the tool, and have the call wait for `tool_call.complete()` or `.fail()`.

        The tool's writes commit, and no thread is held. After `timeout` seconds the call's result
        is `otherwise`. Without that, its outcome counts as unknown.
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
    answers: list[dict[str, Any]] | None = None
    """To the tool's questions so far: see `questions.py`. `None` if the caller cannot be asked."""
    questions_asked: int = 0
    early_answer: Callable[[Asking], dict[str, Any] | None] | None = None
    """Gives an answer to the first question that the caller has sent unasked."""


def dispatch_state(ctx: CallContext) -> DispatchState:
    return ctx._dispatch
