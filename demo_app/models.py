"""The shop's own tables."""

from datetime import date
from decimal import Decimal
from typing import Literal

from sqlalchemy import ForeignKey, Numeric
from sqlalchemy.orm import Mapped, mapped_column, relationship

from demo_app.extensions import Base
from flask_solidloop import Loop

Status = Literal["processing", "shipped", "delivered", "cancelled"]


class Customer(Base):
    __tablename__ = "customers"

    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str]
    email: Mapped[str] = mapped_column(unique=True)

    orders: Mapped[list["Order"]] = relationship(order_by="Order.number")


class Order(Base):
    __tablename__ = "orders"

    number: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    customer_id: Mapped[int] = mapped_column(ForeignKey(Customer.id), index=True)
    item: Mapped[str]
    total: Mapped[Decimal] = mapped_column(Numeric(10, 2))
    status: Mapped[Status]
    address: Mapped[str]
    due_on: Mapped[date]

    refunds: Mapped[list["Refund"]] = relationship(lazy="selectin")

    @property
    def paid(self) -> bool:
        """The card is charged when the parcel leaves."""
        return self.status in ("shipped", "delivered")

    @property
    def refunded(self) -> Decimal:
        return sum((refund.amount for refund in self.refunds), Decimal("0.00"))

    @property
    def is_open(self) -> bool:
        return self.status in ("processing", "shipped")

    @property
    def late(self) -> bool:
        return self.is_open and self.due_on < date.today()


class Refund(Base):
    __tablename__ = "refunds"

    id: Mapped[int] = mapped_column(primary_key=True)
    order_number: Mapped[int] = mapped_column(ForeignKey(Order.number), index=True)
    amount: Mapped[Decimal] = mapped_column(Numeric(10, 2))
    reason: Mapped[str]
    approved_by: Mapped[str | None]

    # The conversation that led to it. The refund stays when that is pruned or erased.
    loop_id: Mapped[int | None] = mapped_column(
        ForeignKey(Loop.id, ondelete="SET NULL"), index=True
    )
    loop: Mapped[Loop | None] = relationship(Loop)
