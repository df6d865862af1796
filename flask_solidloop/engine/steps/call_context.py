"""The `CallContext` that a loop gives to its servers."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any, NoReturn

from flask_solidloop.agent import AnyAgent
from flask_solidloop.content import storable
from flask_solidloop.engine import oauth
from flask_solidloop.engine.runtime.agent_settings import setting
from flask_solidloop.engine.steps.base import Step
from flask_solidloop.limits import check_amount, in_seconds
from flask_solidloop.mcp.context import NO_RESULT, CallContext, dispatch_state
from flask_solidloop.mcp.protocol import Json
from flask_solidloop.mcp.results import tool_result
from flask_solidloop.mcp.server_errors import McpFault
from flask_solidloop.store.models import Loop, ToolCall
from flask_solidloop.store.queries.live import Report
from flask_solidloop.store.queries.rows import CallRow
from flask_solidloop.store.transactions import is_transient

LONGEST_PROGRESS = 500


class Deferral(BaseException):
    """Raised by `ctx.defer()`. It is no `Exception`, so a tool's own `except` lets it through."""

    def __init__(self, timeout: float | None, otherwise: Json | None) -> None:
        self.timeout, self.otherwise = timeout, otherwise


class LoopContext(CallContext):
    """Knows the loop and its agent. Used alone for listings, and for the host's own requests."""

    def __init__(self, agent: AnyAgent, **identity: Any) -> None:
        super().__init__(principal=setting(agent, "mcp_principal"), **identity)
        self._agent = agent
        dispatch_state(self).in_loop = True
        dispatch_state(self).tokens_for = partial(oauth.tokens_for, self.principal)

    @property
    def agent(self) -> AnyAgent:
        return self._agent

    @property
    def loop(self) -> Loop:
        return self._agent.loop

    @contextmanager
    def raising_transient_errors(self) -> Iterator[None]:
        """Raise a transient database error itself, in place of the MCP error that reports it."""
        try:
            yield
        except McpFault:
            if (failure := dispatch_state(self).failure) and is_transient(failure):
                raise failure from failure.__cause__
            raise


class ToolContext(LoopContext):
    """For a model's call of a tool."""

    def __init__(self, step: Step[CallRow, Any]) -> None:
        call = step.row
        super().__init__(
            step.agent,
            idempotency_key=str(call.idempotency_key),
            attempt=call.attempts - bool(call.settlement),
        )
        self._step = step

    @property
    def tool_call(self) -> ToolCall:
        return self._step.session.get_one(ToolCall, self._step.row.id)

    @property
    def cancelled(self) -> bool:
        return self._step.cancelled

    def progress(
        self, message: str, *, done: float | None = None, total: float | None = None
    ) -> None:
        step, text = self._step, storable(str(message)[:LONGEST_PROGRESS])
        lineage = [loop.id for loop in step.claim.lineage]
        amounts = (float(n) if n is not None and math.isfinite(n) else None for n in (done, total))
        step.publisher.report(Report(step.row.id, step.claim.token, lineage, text, *amounts))

    def defer(
        self, timeout: float | timedelta | None = None, *, otherwise: Any = NO_RESULT
    ) -> NoReturn:
        seconds = in_seconds(timeout)
        check_amount("The timeout of defer()", seconds, optional=otherwise is NO_RESULT)
        raise Deferral(seconds, None if otherwise is NO_RESULT else tool_result(otherwise))
