"""The state of shared limits and of providers' outages. None of it is public."""

from datetime import datetime
from decimal import Decimal
from typing import Any
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import ARRAY
from sqlalchemy.orm import Mapped, mapped_column

from flask_solidloop.store.models.base import JSONB, Base, Count, Id, Ref, Stamp


class Waitlist:
    """A row that steps wait on. Their jobs are in the queue: see `queries/waitlists.py`."""

    key: Mapped[str] = mapped_column(primary_key=True, sort_order=-1)
    cursors: Mapped[dict[str, str]] = mapped_column(JSONB, server_default="{}")
    """Which tenant was woken last: see `lanes.Rotation`."""
    check_at: Mapped[Stamp]
    """When a worker next looks whether any waiting step may go."""
    refused_at: Mapped[datetime | None]
    """When a step was last told to wait."""


class SharedLimit(Base, Waitlist):
    """One key of `Limit`. Its row's lock guards its slots and its buckets."""

    __tablename__ = "limits"
    __table_args__ = (sa.Index("limits_by_check_at", "check_at"),)

    rules: Mapped[list[dict[str, Any]]] = mapped_column(JSONB, server_default="[]")
    """The limits with this key, as the last step gave them."""
    asked_at: Mapped[Stamp]
    asked_tokens: Mapped[Count]
    asked_cost: Mapped[Decimal] = mapped_column(server_default="0")
    """What that step wanted. The waiting ones are taken to want as much."""
    typical_reply: Mapped[Ref | None]
    """The tokens that recent requests used beyond the estimate of their prompts."""
    woken: Mapped[Count]
    """The steps that were woken at `woken_at`, and have yet to ask."""
    woken_at: Mapped[Stamp]


class LimitSlot(Base):
    """A request or a call that is under way, with what it has reserved."""

    __tablename__ = "limit_slots"

    key: Mapped[str] = mapped_column(
        sa.ForeignKey("limits.key", ondelete="CASCADE"), primary_key=True
    )
    claim: Mapped[UUID] = mapped_column(primary_key=True)
    tokens: Mapped[Count]
    cost: Mapped[Decimal]
    created_at: Mapped[Stamp]


class LimitBucket(Base):
    """What was used of a limit in a short span. It counts until its last use leaves the window."""

    __tablename__ = "limit_buckets"
    __table_args__ = (sa.Index("limit_buckets_by_key", "key"),)

    id: Mapped[Id]
    key: Mapped[str] = mapped_column(sa.ForeignKey("limits.key", ondelete="CASCADE"))
    per: Mapped[str]
    first_used_at: Mapped[datetime]
    expires_at: Mapped[datetime]
    requests: Mapped[Count]
    tokens: Mapped[Count]
    cost: Mapped[Decimal]


class Outage(Base, Waitlist):
    """One address, model and API key whose requests have failed lately. `key` is their digest."""

    __tablename__ = "outages"

    label: Mapped[str] = mapped_column(server_default="")
    """The model and its host."""
    failures: Mapped[Count]
    """In a row."""
    loop_ids: Mapped[list[int]] = mapped_column(ARRAY(sa.BigInteger), server_default="{}")
    """The first few loops that had them."""
    failed_at: Mapped[Stamp]
    down_since: Mapped[datetime | None]
    closed_until: Mapped[Stamp]
    """No request goes out before this time. If the provider is down, then only one does."""
