"""What people are told of limits and outages. Nothing here locks or writes."""

from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm import Session

from flask_solidloop.engine.throttling import capacity
from flask_solidloop.engine.throttling.limit_waiters import Usage
from flask_solidloop.store.models import Outage
from flask_solidloop.store.models.base import NOW
from flask_solidloop.store.queries import waitlists

IS_CLOSED = Outage.down_since.is_not(None) | (Outage.closed_until > NOW)


@dataclass(frozen=True, slots=True)
class ClosedProvider:
    """A provider that is down, or has asked for a pause."""

    label: str
    down_since: datetime | None
    """`None` if it has only asked for a pause."""
    closed_until: datetime
    waiting: int


@dataclass(frozen=True, slots=True)
class Cap:
    """One amount of a `Limit`, and how much of it is gone."""

    name: str
    per: object
    cap: Decimal | int
    used: Decimal | int
    reserved: Decimal | int | None
    """For requests that are under way. It is not part of `used`."""


def closed_providers(session: Session) -> list[ClosedProvider]:
    """Those with the most waiting loops first."""
    rows = session.scalars(sa.select(Outage).where(IS_CLOSED).order_by(Outage.label)).all()
    waiting = waitlists.count_waiters(session) if rows else {}
    closed = [
        ClosedProvider(r.label, r.down_since, r.closed_until, waiting.get(waitlists.name_of(r), 0))
        for r in rows
    ]
    return sorted(closed, key=lambda each: -each.waiting)


def caps(usage: Usage) -> list[Cap]:
    slots, found = usage.slots, []
    under_way: dict[str, Any] = {
        "requests": slots.taken,
        "tokens": slots.tokens,
        "cost": slots.cost,
    }
    for limit in usage.limits:
        if limit.concurrent is not None:
            found.append(Cap("concurrent", None, limit.concurrent, slots.taken, None))
        for name, cap in capacity.caps_of(limit).items():
            counted = getattr(usage.windows.get(str(limit.per)), name, 0)
            reserved = min(under_way[name], counted)  # A long request outlasts a short window.
            found.append(Cap(name, limit.per, cap, counted - reserved, reserved))
    return found
