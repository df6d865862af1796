"""Whether a loop may make another request: its steps, its budget, and its ancestors' budgets."""

from __future__ import annotations

from dataclasses import dataclass, replace
from decimal import Decimal
from typing import TYPE_CHECKING, Any

from flask_solidloop.engine.runtime.agent_settings import setting
from flask_solidloop.engine.state import transitions
from flask_solidloop.engine.state.change import Change
from flask_solidloop.errors import ConfigurationError
from flask_solidloop.limits import Budget
from flask_solidloop.llm.provider import Provider
from flask_solidloop.store.queries.loops import LoopRow
from flask_solidloop.store.states import Reason

if TYPE_CHECKING:
    from flask_solidloop.engine.steps.turn.step import TurnStep


@dataclass(frozen=True)
class Exhausted:
    owner_id: int
    reason: Reason
    why: str

    def pause(self, change: Change, loop: LoopRow) -> None:
        """The owner pauses with all its children, so that one `resume` continues them."""
        for halted in change.loops[self.owner_id], loop:
            if halted.status.is_live:
                transitions.pause(change, halted, self.reason, self.why)


def exhausted(step: TurnStep, provider: Provider) -> Exhausted | None:
    loop, max_steps = step.loop, step.settings.max_steps
    if max_steps is not None and loop.recent_steps >= max_steps:
        why = (
            f"It has taken {max_steps} steps, the agent's max_steps. resume() allows as many again."
        )
        return Exhausted(loop.id, Reason.MAX_STEPS, why)

    for owner in step.claim.lineage:
        budget = _budget_of(step, owner)
        if budget is None:
            continue
        step.budgets.append(budget)
        require_price(budget, provider)
        for spent, allowed, unit in (
            (owner.spent_tokens, budget.tokens, "tokens"),
            (owner.spent_cost, budget.cost, "dollars"),
            (owner.spent_seconds, budget.seconds, "seconds"),
        ):
            if allowed is not None and spent >= Decimal(str(allowed)):
                used = f"{round(spent, 4):,} of {allowed:,} {unit}"
                why = f"It has spent {used}. resume(budget=Budget(...)) allows more."
                return Exhausted(owner.id, Reason.BUDGET, why)
    return None


def require_prices(step: TurnStep, provider: Provider) -> None:
    """For a provider that a layer chose, after `exhausted` has read the budgets."""
    for budget in step.budgets:
        require_price(budget, provider)


def require_price(budget: Budget, provider: Provider) -> None:
    if budget.cost is not None and not provider.is_priced:
        raise ConfigurationError(
            f"The budget has a cost, and no price is known for {provider.model!r}. Pass "
            "price=Price(input=..., output=...) to its Provider."
        )


def stored(budget: Budget) -> dict[str, Any]:
    return {name: None if limit is None else str(limit) for name, limit in vars(budget).items()}


def restored(limits: dict[str, Any], agents: Budget | None = None) -> Budget:
    """The parts that `resume(budget=)` has set, and the agent's own for the rest."""
    kinds: dict[str, Any] = {"tokens": lambda t: int(Decimal(t)), "cost": Decimal, "seconds": float}
    named = {name: kinds[name](text) for name, text in limits.items() if text is not None}
    return replace(agents or Budget(), **named)


def _budget_of(step: TurnStep, owner: LoopRow) -> Budget | None:
    if owner.agent not in step.runtime.agents:
        raise ConfigurationError(
            f"This worker has no agent {owner.agent!r}, whose budget this loop shares. Register it."
        )
    agent = step.agent if owner is step.loop else step.runtime.agents[owner.agent]._of(owner)
    budget: Budget | None = setting(agent, "budget")
    return restored(owner.budget, budget) if owner.budget else budget
