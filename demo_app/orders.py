"""The tools that read and change orders, for the agents and for outside MCP clients alike.

No tool commits. What it leaves in `db.session` commits with its result, and so happens once.
None has any other effect, so each says that it may run again after an interruption.
"""

from datetime import date, timedelta
from decimal import Decimal
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, field_validator
from sqlalchemy import Select, select

from demo_app.extensions import db
from demo_app.models import Customer, Order, Refund, Status
from flask_solidloop import CallContext, ToolError, Toolset

APPROVAL_LIMIT = Decimal(50)

Number = Annotated[int, Field(gt=0, le=999_999_999, description="The order's number.")]
Dollars = Annotated[Decimal, Field(gt=0, decimal_places=2, description="In dollars.")]
Line = Annotated[str, Field(min_length=3, max_length=300)]

orders = Toolset("orders", version="1.0.0")


class OrderView(BaseModel):
    model_config = ConfigDict(from_attributes=True)

    number: int
    item: str
    status: Status
    total: Decimal
    refunded: Decimal
    address: str
    due_on: date
    late: bool


class Delivery(BaseModel):
    day: date

    @field_validator("day")
    @classmethod
    def is_soon(cls, day: date) -> date:
        if not date.today() < day <= date.today() + timedelta(30):
            raise ValueError("Choose a day from tomorrow on, within 30 days.")
        return day


@orders.tool(read_only=True)
def list_orders(ctx: CallContext) -> dict[str, list[int]]:
    """List the numbers of the customer's orders."""
    return {"orders": [order.number for order in db.session.scalars(visible_orders(ctx))]}


@orders.tool(read_only=True)
def find_order(number: Number, ctx: CallContext) -> OrderView:
    """Look an order up by its number."""
    return OrderView.model_validate(load(number, ctx))


@orders.tool(idempotent=True)
def change_address(number: Number, address: Line, ctx: CallContext) -> str:
    """Send an order to another address. Possible until it ships."""
    load_unshipped(number, ctx).address = address
    return f"Order {number} will go to {address}."


@orders.tool(idempotent=True)
def cancel_order(number: Number, ctx: CallContext) -> str:
    """Cancel an order. Possible until it ships."""
    load_unshipped(number, ctx).status = "cancelled"
    return f"Order {number} is cancelled. The card was not charged."


@orders.tool(idempotent=True)
def reschedule(number: Number, ctx: CallContext) -> str:
    """Have an order come on another day. It asks the customer which, so do not ask yourself."""
    order = load(number, ctx, lock=True)
    if not order.is_open:
        raise ToolError(f"Order {number} is already {order.status}.")
    # The call waits here with no lock or thread, and runs again from the top with the answer.
    order.due_on = ctx.ask(f"When should order {number} come?", Delivery).day
    return f"Order {number} will come on {order.due_on}."


def why_not_refundable(order: Order, amount: Decimal) -> str | None:
    if not order.paid:
        return f"Order {order.number} is {order.status}, so the card was not charged."
    if amount > order.total - order.refunded:
        return f"Order {order.number} has ${order.total - order.refunded} left to refund."
    return None


def over_the_limit(arguments: dict[str, Any], ctx: CallContext) -> bool:
    """Earlier refunds count, or a large one could be had as several small ones."""
    order = db.session.scalar(visible_orders(ctx).filter_by(number=arguments["number"]))
    if order is None or why_not_refundable(order, arguments["amount"]):
        return False  # The tool refuses it, and nobody has to wait for that.
    return bool(order.refunded + arguments["amount"] > APPROVAL_LIMIT)


@orders.tool(requires_approval=over_the_limit, if_interrupted="retry")
def refund(number: Number, amount: Dollars, reason: Line, ctx: CallContext) -> str:
    """Pay back all or part of an order that has shipped."""
    order = load(number, ctx, lock=True)
    approved_by = ctx.tool_call.decided_by if ctx.tool_call else None
    if problem := why_not_refundable(order, amount):
        raise ToolError(problem)
    # Another conversation may have refunded this order since `over_the_limit` looked.
    if order.refunded + amount > APPROVAL_LIMIT and approved_by is None:
        raise ToolError("This refund now needs approval from staff. Ask for it again.")
    order.refunds.append(
        Refund(amount=amount, reason=reason, approved_by=approved_by, loop=ctx.loop)
    )
    return f"Refunded ${amount:.2f} of order {number}."


@orders.resource("shop://policy")
def policy() -> str:
    """What the shop promises its customers."""
    return (
        "An order can be cancelled or sent elsewhere until it ships, and refunded after that. "
        f"Staff approve refunds that come to more than ${APPROVAL_LIMIT} for one order."
    )


@orders.prompt
def apologise(number: str) -> str:
    """Draft an apology for a late order."""
    return f"Look up order {number}, and draft a short apology that says where it stands."


def visible_orders(ctx: CallContext) -> Select[Any]:
    """Who is asking decides what can be reached, whatever the model was talked into."""
    every_order = select(Order).order_by(Order.number)
    if isinstance(ctx.principal, Customer):
        return every_order.filter_by(customer_id=ctx.principal.id)
    if ctx.loop is None:  # An outside client, which showed the staff's token.
        return every_order
    raise ToolError("This conversation has no customer, so it has no orders.")


def load(number: int, ctx: CallContext, *, lock: bool = False) -> Order:
    query = visible_orders(ctx).filter_by(number=number)
    if lock:
        query = query.with_for_update().execution_options(populate_existing=True)
    order: Order | None = db.session.scalar(query)
    if order is None:
        raise ToolError(f"There is no order {number} on this account.")
    return order


def load_unshipped(number: int, ctx: CallContext) -> Order:
    order = load(number, ctx, lock=True)
    if order.status != "processing":
        raise ToolError(f"Order {number} is already {order.status}.")
    return order
