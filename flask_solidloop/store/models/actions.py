"""What operators have done in the admin, to one loop or to many. None of it is public."""

from datetime import datetime

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import ARRAY
from sqlalchemy.orm import Mapped, mapped_column

from flask_solidloop.store.models.base import JSONB, Base, Count, Id, Ref, Stamp, owner


class Action(Base):
    """One thing that an operator did to a loop. It commits with its effect."""

    __tablename__ = "actions"
    __table_args__ = (
        sa.Index("actions_by_loop", "loop_id", "id"),
        sa.Index("actions_by_operator", "by"),
    )

    id: Mapped[Id]
    loop_id: Mapped[int] = owner("loops")
    by: Mapped[str]
    what: Mapped[str]
    """Words that follow the name, such as "paused it"."""
    bulk_id: Mapped[Ref | None]
    created_at: Mapped[Stamp]


class BulkAction(Base):
    """One control for many loops. Once it is confirmed, workers apply it a batch at a time."""

    __tablename__ = "bulk_actions"

    id: Mapped[Id]
    verb: Mapped[str]
    by: Mapped[str]
    cancelled_by: Mapped[str | None]
    tenants: Mapped[list[str] | None] = mapped_column(ARRAY(sa.Text))
    """Those of the operator who chose the loops. `None` is all."""
    filters: Mapped[dict[str, str]] = mapped_column(JSONB)
    """Those of the list. A `status` or a `reason` has the spelling of the column."""
    loop_ids: Mapped[list[int]] = mapped_column(ARRAY(sa.BigInteger), deferred=True)
    """The loops that were counted. It is emptied at the end."""
    total: Mapped[Count]
    position: Mapped[Count]
    """How many of them have had their turn."""
    applied: Mapped[Count]
    refused: Mapped[Count]
    refusals: Mapped[dict[str, str]] = mapped_column(JSONB, server_default="{}")
    """Why, for the first few, by the loop's id."""
    created_at: Mapped[Stamp]
    due_at: Mapped[datetime | None]
    """When a worker may take the next batch. `None` until it is confirmed, and after its end."""
    finished_at: Mapped[datetime | None]
