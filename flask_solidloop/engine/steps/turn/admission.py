"""Decides whether a request may go out: by steps, budgets, shared limits and its provider."""

from decimal import Decimal
from typing import Any

from flask_solidloop.agent import AnyAgent
from flask_solidloop.engine.runtime.agent_settings import setting
from flask_solidloop.engine.state.controls import merged_budget
from flask_solidloop.engine.steps.base import EndStep, Step
from flask_solidloop.engine.steps.turn import decide
from flask_solidloop.engine.steps.turn.draft import Draft
from flask_solidloop.engine.steps.turn.outcome import Paused, Waitlisted
from flask_solidloop.engine.steps.turn.provider_health import ProviderHealth
from flask_solidloop.engine.throttling.capacity import Amount
from flask_solidloop.engine.throttling.outages import Down
from flask_solidloop.engine.throttling.reservations import LONGEST_WAIT, OverLimit, Reservation
from flask_solidloop.errors import ConfigurationError
from flask_solidloop.limits import Budget, Limit
from flask_solidloop.llm.chat import Reply, Usage
from flask_solidloop.llm.provider import Provider
from flask_solidloop.llm.provider_errors import ProviderError
from flask_solidloop.middleware.turn import Turn
from flask_solidloop.store.queries.rows import LoopRow
from flask_solidloop.store.states import Reason


class Admission:
    """One turn's limits, read from the agents once."""

    def __init__(self, step: Step[LoopRow, Any], attempt: decide.Attempt, draft: Draft) -> None:
        self._step, self._attempt, self._draft = step, attempt, draft
        self._loop, self._max_steps = step.loop, attempt.settings.max_steps
        agents = {owner: _agent_of(step, owner) for owner in step.claim.lineage}
        budgets = {o: merged_budget(o.budget, setting(a, "budget")) for o, a in agents.items()}
        self._budgets = {owner: budget for owner, budget in budgets.items() if budget}
        self._limits = [limit for agent in agents.values() for limit in setting(agent, "limits")]
        self._reservation: Reservation | None = None
        self._spent_before = draft.spent
        self._health: ProviderHealth | None = None

    def admit(self, provider: Provider) -> None:
        """Raise `EndStep`, with the reason to wait, unless a request may go to this provider."""
        if self._max_steps is not None and self._loop.recent_steps >= self._max_steps:
            why = f"It has taken {self._max_steps} steps, the agent's max_steps."
            raise EndStep(Paused(Reason.MAX_STEPS, f"{why} resume() allows as many again."))
        for owner, budget in self._budgets.items():
            require_price(budget, provider)
            for spent, allowed, unit in (
                (owner.spent_tokens, budget.tokens, "tokens"),
                (owner.spent_cost, budget.cost, "dollars"),
                (owner.spent_seconds, budget.seconds, "seconds"),
            ):
                if allowed is not None and spent >= Decimal(str(allowed)):
                    used = f"{round(spent, 4):,} of {allowed:,} {unit}"
                    why = f"It has spent {used}. resume(budget=Budget(...)) allows more."
                    raise EndStep(Paused(Reason.BUDGET, why, owner.id))

    def reserve(self, turn: Turn) -> None:
        """As `admit`, for what the fleet shares. Call `settle` when the request has ended."""
        self.settle(None)
        provider, prompt = turn.provider, self._attempt.estimate
        health = ProviderHealth(self._step, provider, turn.request.headers)
        if down := health.admit(has_fallback=decide.has_fallback(self._attempt)):
            raise EndStep(decide.in_outage(self._attempt, down))
        if self._limits:
            for limit in self._limits:
                require_price(limit, provider)

            def cost(reply: int) -> Decimal:
                return provider.cost(Usage(prompt, reply)) or Decimal(0)

            claim = self._step.claim
            self._reservation = Reservation(self._step.runtime, claim.token, prompt, cost)
            self._spent_before = self._draft.spent
            try:
                self._reservation.take(self._limits, claim.woken_from)
            except OverLimit as refused:
                wait = Waitlisted("It is over a limit.", refused.waitlist, LONGEST_WAIT)
                raise EndStep(wait) from None
        self._health = health

    def settle(self, end: Reply | ProviderError | None) -> Down | None:
        """Tell the fleet how the request has ended. Returns the outage that an error is part of."""
        if self._reservation:
            (tokens, cost), (tokens_before, cost_before) = self._draft.spent, self._spent_before
            self._reservation.settle(Amount(1, tokens - tokens_before, cost - cost_before))
        health, self._health = self._health, None
        return health.report(end) if health and end else None


def require_price(cap: Budget | Limit, provider: Provider) -> None:
    if cap.cost is not None and not provider.is_priced:
        owner = f"The limit {cap.key!r}" if isinstance(cap, Limit) else "The budget"
        raise ConfigurationError(
            f"{owner} has a cost, and no price is known for {provider.model!r}. Pass "
            "price=Price(input=..., output=...) to its Provider."
        )


def _agent_of(step: Step[LoopRow, Any], owner: LoopRow) -> AnyAgent:
    if owner.agent not in step.runtime.agents:
        raise ConfigurationError(
            f"This worker has no agent {owner.agent!r}, whose budget this loop shares. Register it."
        )
    return step.agent if owner is step.loop else step.runtime.agent_of(owner)
