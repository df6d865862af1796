"""The built-in middleware of a model turn, and how a stack of it is run."""

import math
from dataclasses import replace
from typing import Any

from flask_solidloop.engine.runtime.history_cache import LoopHistory
from flask_solidloop.engine.runtime.logs import logger
from flask_solidloop.engine.steps.base import EndStep, Step
from flask_solidloop.engine.steps.mcp_log import McpLog
from flask_solidloop.engine.steps.turn import decide
from flask_solidloop.engine.steps.turn.admission import Admission
from flask_solidloop.engine.steps.turn.deferred_calls import unwrap_calls
from flask_solidloop.engine.steps.turn.draft import Draft
from flask_solidloop.engine.steps.turn.initialize import initialize
from flask_solidloop.engine.steps.turn.outcome import Retry
from flask_solidloop.engine.steps.turn.prompt_history import tokens_in
from flask_solidloop.engine.steps.turn.request_plan import RequestPlan, detach_from_cache
from flask_solidloop.errors import ConfigurationError
from flask_solidloop.llm.chat import Reply, Usage, forget_spans
from flask_solidloop.llm.exchange import Exchange
from flask_solidloop.llm.provider_errors import ModelUnavailable, ProviderError, discarded_reply
from flask_solidloop.mcp.server_errors import McpFault
from flask_solidloop.middleware.stack import Next, Stack, bind, call_layers, has_host_layers
from flask_solidloop.middleware.turn import Turn, set_request
from flask_solidloop.store.host_session import commit_keeping_rows
from flask_solidloop.store.queries.rows import LoopRow


def default_stack() -> Stack[Turn]:
    """The names of the layers in `TurnLayers`. `use` adds the host's between the two groups."""
    return Stack(
        outer=["error_handling", "agent_initialization", "message_building"],
        inner=["event_logging", "response_parsing", "network_calling"],
    )


class _Replan(BaseException):
    """Unwinds the layers to `message_building`, which runs them again with this plan."""

    def __init__(self, plan: RequestPlan) -> None:
        self.plan = plan


class TurnLayers:
    """Runs one turn's stack. The built-in layers are its methods, outermost first."""

    def __init__(
        self,
        step: Step[LoopRow, Any],
        stack: Stack[Turn],
        attempt: decide.Attempt,
        admission: Admission,
        history: LoopHistory,
        draft: Draft,
        mcp_log: McpLog,
    ) -> None:
        self.step, self.stack, self.attempt, self.admission = step, stack, attempt, admission
        self.history, self.draft, self.mcp_log = history, draft, mcp_log
        self.exchange: Exchange | None = None
        self._plans: list[RequestPlan] = []

    def run(self, turn: Turn) -> Reply:
        # Admission is no layer of the stack, so that the host cannot remove it. It comes just
        # before the last layer, which sends the request, and first too, as any layer may answer.
        layers = bind(self.stack, self)
        try:
            call_layers([self._admit, *layers[:-1], self._reserve, *layers[-1:]], turn)
        finally:
            self.draft.seconds = self.step.elapsed
            self.draft.reply = turn.reply if isinstance(turn.reply, Reply) else None
            if self.exchange:
                self.exchange.close()
            self.admission.settle(self.draft.reply)
        if not (reply := self.draft.reply):
            raise ConfigurationError(
                "The turn has no reply. A middleware calls call_next(turn), or sets turn.reply to "
                "a Reply."
            )
        unwrap_calls(reply, self.history.sessions)  # Those that a layer has made.
        if not {"response_parsing", "network_calling"} <= set(self.stack):
            self.attempt.model_text = reply.content  # The host's own client is in their place.
        if self.attempt.model_text not in (None, reply.content):
            forget_spans(reply)
        return reply

    def _admit(self, turn: Turn, call_next: Next[Turn]) -> None:
        self.admission.admit(turn.provider)
        call_next(turn)

    def _reserve(self, turn: Turn, call_next: Next[Turn]) -> None:
        self.admission.admit(turn.provider)
        self.admission.reserve(turn)
        call_next(turn)

    def error_handling(self, turn: Turn, call_next: Next[Turn]) -> None:
        """Turn a provider's or a server's error into a retry, a fallback or a failed loop."""
        try:
            call_next(turn)
        except ProviderError as error:
            if down := self.admission.settle(error):
                raise EndStep(decide.in_outage(self.attempt, down, str(error))) from error
            outcome = decide.after_provider_error(self.attempt, turn.provider, error)
            if isinstance(error, ModelUnavailable) and isinstance(outcome, Retry):
                logger.warning("The turn goes to a fallback. %s: %s", turn.provider.model, error)
            raise EndStep(outcome) from error
        except McpFault as error:
            raise EndStep(decide.after_mcp_error(self.attempt, error)) from error

    def agent_initialization(self, turn: Turn, call_next: Next[Turn]) -> None:
        """Read the tools and the system prompt after a start, a resume or a compaction."""
        if self.step.loop.initialized_at is None:
            initialize(self.step, self.history, self.mcp_log)
        call_next(turn)

    def message_building(self, turn: Turn, call_next: Next[Turn]) -> None:
        """Fill `turn.request` from the history, or ask for a summary if that is too long."""
        provider, unfilled, attempt = turn.provider, turn.request, self.attempt
        self._plans = [RequestPlan(self.history, attempt, provider)]
        while True:
            plan, request = self._plans[-1], replace(unfilled)
            plan.fill(request)
            attempt.cut, attempt.estimate = plan.cut, plan.estimate
            attempt.summarises_files = plan.summarises_files
            request.quirks = self.step.runtime.shared_quirks.union(attempt.quirks)
            if has_host_layers(self.stack):
                detach_from_cache(request)
            turn.is_compaction = plan.cut is not None
            set_request(turn, provider, request)
            try:
                return call_next(turn)
            except _Replan as replan:
                self._plans.append(replan.plan)

    def event_logging(self, turn: Turn, call_next: Next[Turn]) -> None:
        """Keep what really went out and came back, for the wire log."""
        earlier = self.exchange
        try:
            call_next(turn)
        finally:
            if self.exchange and self.exchange is not earlier and self.exchange.record:
                self.draft.exchanges.append((turn.provider.model, self.exchange.record))

    def response_parsing(self, turn: Turn, call_next: Next[Turn]) -> None:
        """Read the response into `turn.reply`, and show its text to viewers as it arrives."""
        earlier = self.exchange
        call_next(turn)
        if self.exchange is None or self.exchange is earlier:
            return
        draft, reply, usage = self.draft, None, None
        try:
            with self.step.publisher.publishing(*draft.texts.values()):
                turn.reply = reply = self.exchange.read(None if turn.is_compaction else draft.write)
            unwrap_calls(reply, self.history.sessions)
            self.attempt.model_text, usage = reply.content, reply.usage
            if usage:
                draft.charge(turn.provider, usage, reply.model)
        except ProviderError as error:
            if usage := discarded_reply(error).usage:
                draft.charge(turn.provider, usage)
            raise
        finally:
            written = (
                reply.content + reply.reasoning if reply else "".join(map(draft.text, draft.texts))
            )
            if (reply or written or self.step.cancelled) and not usage:
                estimate = Usage(self.attempt.estimate, tokens_in(written))
                draft.charge_estimate(turn.provider, estimate)

    def network_calling(self, turn: Turn, call_next: Next[Turn]) -> None:
        """Send the request. What earlier layers wrote is committed, to free the connection."""
        if self._plans and turn.reply is None and turn.provider is not self._plans[-1].provider:
            self._replan_if_needed(RequestPlan(self.history, self.attempt, turn.provider))
        commit_keeping_rows(self.step.session)
        transport = self.step.runtime.transport_of(self.step.loop.agent)
        self.exchange = exchange = Exchange(turn.provider, turn.request, transport)
        self.draft.requests.append((turn.provider, exchange))
        if was_cancelled := self.step.cancelled:
            exchange.abort()
        try:
            exchange.open()
        except ProviderError as error:
            if self.step.cancelled and not was_cancelled and error.status is None:
                # We hung up while the model was reading the prompt.
                self.draft.charge_estimate(turn.provider, Usage(self.attempt.estimate))
            raise
        finally:
            self.draft.was_sent |= exchange.record is not None
        call_next(turn)

    def _replan_if_needed(self, other: RequestPlan) -> None:
        """A layer has chosen another provider, whose window may call for other messages."""
        current, tried = self._plans[-1], [plan.window for plan in self._plans]
        # A layer may choose by `is_compaction`, so a larger window is tried only once.
        is_worth_trying = other.window < current.window or other.window not in [*tried, math.inf]
        if is_worth_trying and other.messages != current.messages:
            raise _Replan(other)
