"""What has been used of a shared limit. The caller of a write has locked the limit's row."""

from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.orm import Session

from flask_solidloop.store.models import LimitBucket, LimitSlot, SharedLimit
from flask_solidloop.store.models.base import NOW, table_of
from flask_solidloop.store.queries import leases

_buckets, _slots = table_of(LimitBucket), table_of(LimitSlot)
_bucket, _slot = _buckets.c, _slots.c


def windows(session: Session, key: str, now: datetime) -> dict[str, Any]:
    """By `per`: the sums of the buckets that count, the first expiry, and the newest bucket."""
    sums = [sa.func.sum(_bucket[name]).label(name) for name in ("requests", "tokens", "cost")]
    totals = sa.select(
        _bucket.per,
        *sums,
        sa.func.min(_bucket.expires_at).label("first_expiry"),
        sa.func.max(_bucket.id).label("newest_id"),
        sa.func.max(_bucket.first_used_at).label("newest_since"),
    ).where(_bucket.key == key, _bucket.expires_at > now)
    return {row.per: row for row in session.execute(totals.group_by(_bucket.per))}


def slots(session: Session, key: str) -> Any:
    """How many are `taken`, and the `tokens` and `cost` that they have reserved."""
    sums = [sa.func.coalesce(sa.func.sum(_slot[n]), 0).label(n) for n in ("tokens", "cost")]
    totals = sa.select(sa.func.count().label("taken"), *sums).where(_slot.key == key)
    return session.execute(totals).one()


def open_bucket(session: Session, key: str, per: str, now: datetime) -> int:
    """Add an empty bucket, and delete those that no longer count."""
    session.execute(_buckets.delete().where(_bucket.key == key, _bucket.expires_at <= now))
    empty = {"key": key, "per": per, "first_used_at": now, "expires_at": now, "cost": 0}
    return int(session.execute(_buckets.insert().returning(_bucket.id), empty).scalar_one())


def add(
    session: Session, bucket_id: int, amounts: dict[str, Any], expires_at: datetime | None = None
) -> None:
    values = {name: _bucket[name] + amount for name, amount in amounts.items()}
    values["expires_at"] = sa.func.greatest(_bucket.expires_at, expires_at)
    session.execute(_buckets.update().where(_bucket.id == bucket_id).values(values))


def take_slot(session: Session, key: str, claim: UUID, tokens: int, cost: Decimal) -> None:
    session.execute(_slots.insert(), {"key": key, "claim": claim, "tokens": tokens, "cost": cost})


def free_slots(session: Session, keys: list[str], claim: UUID) -> None:
    session.execute(_slots.delete().where(_slot.key.in_(keys), _slot.claim == claim))


def keys_with_lost_slots(session: Session, lease: float) -> list[str]:
    return list(session.scalars(sa.select(_slot.key).where(_is_lost(lease)).distinct()))


def free_lost_slots(session: Session, limit: SharedLimit, lease: float) -> None:
    session.execute(_slots.delete().where(_slot.key == limit.key, _is_lost(lease)))


def _is_lost(lease_seconds: float) -> sa.ColumnElement[bool]:
    """Its worker is dead, or no longer runs its step."""
    lease = timedelta(seconds=lease_seconds)
    return leases.has_lapsed(_slot.claim, _slot.created_at + lease < NOW, lease)
