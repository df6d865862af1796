"""A user's code, which is only type-checked: `mypy` covers it, and test_pyright.py.

Each `type: ignore` marks a mistake that both checkers must catch. One that is not needed fails.
"""

# pyright: strict, reportUnnecessaryTypeIgnoreComment=true

from collections.abc import Callable
from datetime import timedelta
from decimal import Decimal
from functools import cached_property
from typing import Any, assert_type

from flask import Flask, Request
from pydantic import BaseModel
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from flask_solidloop import (
    Agent,
    Budget,
    CallContext,
    HttpServer,
    Loop,
    LoopStatus,
    Message,
    Provider,
    SolidLoop,
    Stack,
    ToolCall,
    Toolset,
    Turn,
    bearer_token,
)
from flask_solidloop.testing import call, run_jobs, script

solidloop = SolidLoop()
orders = Toolset("orders", version="1.0.0")


class Base(DeclarativeBase):
    pass


class Customer(Base):
    __tablename__ = "customers"

    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str]


class Report(BaseModel):
    summary: str


@orders.tool
async def find_order(number: int) -> dict[str, int]:
    return {"number": number}


def is_large(arguments: dict[str, Any], ctx: CallContext) -> bool:
    return bool(arguments["amount"] > 50)


@orders.tool(requires_approval=is_large, if_interrupted="ask")
def refund(amount: Decimal, ctx: CallContext) -> str:
    return ctx.idempotency_key


@solidloop.llm_middlewares.use
def be_brief(turn: Turn, call_next: Callable[[Turn], None]) -> None:
    turn.request.params["max_tokens"] = 200
    call_next(turn)


@solidloop.admin_auth
def staff(request: Request) -> str | None:
    return request.remote_user


@solidloop.agent
class Support(Agent):
    provider = Provider("claude-sonnet-5", dialect="anthropic")
    system_prompt = "You help customers with their orders."
    mcps = [orders, HttpServer("docs", "https://docs.example.com/mcp", token=lambda: "secret")]
    max_steps = None

    def on_message(self, message: Message) -> None:
        self.loop.update_state(last=message.id)

    def on_status(self, previous: LoopStatus) -> None:
        assert_type(self.loop.cost, Decimal | None)

    def configure_llm_middlewares(self, stack: Stack[Turn]) -> None:
        stack.delete(be_brief)


@solidloop.agent
class Review(Agent[Customer, Report]):
    provider = Provider("gpt-5-mini")
    mcps = [Support.as_tool("Ask the support desk.")]
    output_type = Report
    budget = Budget(cost=0.5)

    @property
    def system_prompt(self) -> str:
        return f"Review the account of {assert_type(self.subject, Customer).name}."


class Computed(Agent[Customer]):
    fallbacks = (Provider("gpt-5-mini"),)
    max_duration = timedelta(minutes=5)
    reasoning_strategies = ["xml"]
    compaction = None

    @property
    def max_steps(self) -> int:
        return 2 * assert_type(self.max_retries, int)

    @cached_property
    def provider(self) -> Provider:
        return Provider(self.subject.name)

    @property
    def mcps(self) -> list[Toolset]:
        return [orders]

    @property
    def mcp_principal(self) -> str:
        return self.subject.name


class Mistyped(Agent):
    max_steps = "ten"  # type: ignore[assignment]
    provider = "gpt-5-mini"  # type: ignore[assignment]
    mcps = [find_order]  # type: ignore[list-item]
    budget = 5  # type: ignore[assignment]

    @property
    def max_retries(self) -> str:  # type: ignore[override]
        return "five"


def right(app: Flask, customer: Customer, ctx: CallContext) -> None:
    solidloop.init_app(app)
    app.register_blueprint(orders.blueprint(auth=bearer_token("secret")), url_prefix="/mcp")
    script(Support, call("find_order", number=1), "Shipped.")
    run_jobs()

    assert_type(ctx.loop, Loop | None)
    assert_type(ctx.agent, Agent[Any, Any] | None)
    assert_type(ctx.tool_call, ToolCall | None)
    assert_type(refund(Decimal(5), ctx), str)
    assert_type(Support.start("Hello").wait().output, str | None)
    loop = assert_type(Review.start("Go", subject=customer), Loop[Report])
    assert_type(loop.fork(loop.messages[0]).output, Report | None)
    assert_type(loop.pending_approvals[0], ToolCall).approve(by="staff")


def wrong(report: Report) -> None:
    Review.start("Go", subject=report)  # type: ignore[arg-type]
    Support.start(42)  # type: ignore[arg-type]
    Support.start("Hello").send("Later", at="tomorrow")  # type: ignore[arg-type]
    orders.tool(if_interrupted="ignore")  # type: ignore[call-overload]
    solidloop.agent(Report)  # type: ignore[type-var]
