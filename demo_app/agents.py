"""A support agent that talks to customers, and a reviewer that delegates and returns a report."""

from pydantic import BaseModel

from demo_app.extensions import solidloop
from demo_app.models import Customer
from demo_app.orders import orders, policy
from demo_app.provider import choose_provider
from flask_solidloop import Agent, Budget, McpServer, Provider


class UsesTheShopsModel:
    @property
    def provider(self) -> Provider:
        return choose_provider()


@solidloop.agent
class Support(UsesTheShopsModel, Agent[Customer]):
    system_prompt = (
        "You are the support desk of a shop that sells coffee gear. Look an order up before "
        "you speak of it or change it. Answer briefly. Notes from staff are for you alone: tell "
        f"the customer only the outcome. {policy()}"
    )
    mcps = [orders]
    budget = Budget(tokens=500_000)


@solidloop.agent
class OrderCheck(UsesTheShopsModel, Agent[Customer]):
    system_prompt = "Look up the one order you are given. Say in a sentence whether it is late."
    mcps = [McpServer("orders", orders, tools=["find_order"])]
    max_steps = 5


class Finding(BaseModel):
    order: int
    needs_attention: bool
    note: str


class Report(BaseModel):
    summary: str
    findings: list[Finding]


@solidloop.agent
class AccountReview(UsesTheShopsModel, Agent[Customer, Report]):
    system_prompt = (
        "List the customer's orders, have all of them checked at once, and report on each. "
        "An order whose check failed needs attention."
    )
    mcps = [
        McpServer("orders", orders, tools=["list_orders"]),
        OrderCheck.as_tool("Check one order. Give its number in the task.", name="check_order"),
    ]
    output_type = Report
    budget = Budget(tokens=200_000)  # Its children spend from this too.
