"""Decides whether a request may go out: by the loop's steps, its budget and its ancestors'."""

from decimal import Decimal
from typing import Any

from flask_solidloop.engine.runtime.agent_settings import setting
from flask_solidloop.engine.state.controls import merged_budget
from flask_solidloop.engine.steps.base import EndStep, Step
from flask_solidloop.engine.steps.turn.outcome import Paused
from flask_solidloop.errors import ConfigurationError
from flask_solidloop.limits import Budget
from flask_solidloop.llm.provider import Provider
from flask_solidloop.store.queries.rows import LoopRow
from flask_solidloop.store.states import Reason


class Admission:
    """One turn's limits, read from the agents once."""

    def __init__(self, step: Step[LoopRow, Any], max_steps: int | None) -> None:
        self._loop, self._max_steps = step.loop, max_steps
        self._budgets = {
            owner: budget for owner in step.claim.lineage if (budget := _budget_of(step, owner))
        }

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


def require_price(budget: Budget, provider: Provider) -> None:
    if budget.cost is not None and not provider.is_priced:
        raise ConfigurationError(
            f"The budget has a cost, and no price is known for {provider.model!r}. Pass "
            "price=Price(input=..., output=...) to its Provider."
        )


def _budget_of(step: Step[LoopRow, Any], owner: LoopRow) -> Budget | None:
    if owner.agent not in step.runtime.agents:
        raise ConfigurationError(
            f"This worker has no agent {owner.agent!r}, whose budget this loop shares. Register it."
        )
    agent = step.agent if owner is step.loop else step.runtime.agent_of(owner)
    return merged_budget(owner.budget, setting(agent, "budget"))
