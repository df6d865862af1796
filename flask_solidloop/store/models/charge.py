"""The ledger: what each model request used and cost."""

import sqlalchemy as sa
from sqlalchemy.orm import Mapped, mapped_column

from flask_solidloop.store.models.base import Base, Flag, Metered, Stamp, where_set


class Charge(Base, Metered):
    """Only ever appended. It has no content, subject or foreign key, so it outlives its loop."""

    __tablename__ = "charges"
    __table_args__ = (
        sa.Index("charges_by_time", "created_at"),
        where_set("charges_by_tenant", "tenant", "created_at"),
    )

    message_id: Mapped[int] = mapped_column(sa.BigInteger, primary_key=True)
    number: Mapped[int] = mapped_column(sa.BigInteger, primary_key=True)
    """Its place among the charges of that message's turn, from 0."""
    tenant: Mapped[str | None]
    agent: Mapped[str]
    model: Mapped[str | None]
    is_estimate: Mapped[Flag]
    created_at: Mapped[Stamp]
