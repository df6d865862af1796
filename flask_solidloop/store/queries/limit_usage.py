"""What has been used of a shared limit."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from decimal import Decimal
from functools import cache
from typing import Any
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.orm import Session

from flask_solidloop.store.models import LimitBucket, LimitSlot, SharedLimit
from flask_solidloop.store.models.base import NOW, table_of
from flask_solidloop.store.queries import leases
from flask_solidloop.store.queries.batch import Batch
from flask_solidloop.store.queries.compiled import Compiled

_buckets, _slots = table_of(LimitBucket), table_of(LimitSlot)
_bucket, _slot = _buckets.c, _slots.c


@dataclass(frozen=True, slots=True)
class Window:
    """The buckets of one `per` that still count."""

    requests: int
    tokens: int
    cost: Decimal
    first_expiry: datetime
    newest_id: int
    newest_since: datetime


@dataclass(frozen=True, slots=True)
class Slots:
    """How many are `taken`, and what they have reserved."""

    taken: int
    tokens: int
    cost: Decimal


def _read_statement() -> Compiled:
    key, now = sa.bindparam("key", type_=sa.Text), sa.select(NOW.label("now")).cte().c.now
    sums = [sa.func.coalesce(sa.func.sum(_slot[name]), 0) for name in ("tokens", "cost")]
    slots = sa.select(sa.func.count(), *sums).where(_slot.key == key).subquery()
    windows = sa.select(
        _bucket.per,
        *(sa.func.sum(_bucket[name]) for name in ("requests", "tokens", "cost")),
        sa.func.min(_bucket.expires_at),
        sa.func.max(_bucket.id),
        sa.func.max(_bucket.first_used_at),
    ).where(_bucket.key == key, _bucket.expires_at > sa.select(now).scalar_subquery())
    by_per = windows.group_by(_bucket.per).subquery()
    every = sa.select(sa.select(now).scalar_subquery(), slots, by_per)
    return Compiled(every.select_from(slots.outerjoin(by_per, sa.true())))


_READ = _read_statement()
_limit = table_of(SharedLimit).c
_REFUSING = Compiled(
    sa.select(_limit.key).where(
        _limit.key == sa.any_(sa.bindparam("keys", type_=sa.ARRAY(sa.Text))),
        _limit.refused_at.is_not(None),
    )
)


def read(session: Session, key: str) -> tuple[datetime, Slots, dict[str, Window]]:
    """The time, the slots, and the windows by `per`, in one round trip: the limit may be locked."""
    rows = _READ.run(session.connection(), {"key": key})
    windows = {row[4]: Window(*row[5:]) for row in rows if row[4]}
    return rows[0][0], Slots(*rows[0][1:4]), windows


def open_bucket(session: Session, key: str, per: str, now: datetime, expires_at: datetime) -> int:
    """Add an empty bucket, and delete those that no longer count."""
    expired = sa.select(_bucket.id).where(_bucket.key == key, _bucket.expires_at <= now)
    unlocked = expired.with_for_update(skip_locked=True).correlate(None)
    session.execute(_buckets.delete().where(_bucket.id.in_(unlocked)))
    empty = {"key": key, "per": per, "first_used_at": now, "expires_at": expires_at, "cost": 0}
    return int(session.execute(_buckets.insert().returning(_bucket.id), empty).scalar_one())


def add(
    batch: Batch, bucket_id: int, amounts: dict[str, Any], expires_at: datetime | None = None
) -> None:
    batch.add(_add_to_bucket, _buckets, {"id": bucket_id, "expires_at": expires_at, **amounts})


def _add_to_bucket(buckets: sa.Table, values: dict[str, Any]) -> sa.Update:
    this = buckets.update().where(_bucket.id == values.pop("id")).returning(_bucket.id)
    expires_at = sa.cast(values.pop("expires_at"), _bucket.expires_at.type)
    sums = {name: _bucket[name] + amount for name, amount in values.items()}
    return this.values(expires_at=sa.func.greatest(_bucket.expires_at, expires_at), **sums)


def take_slot(batch: Batch, key: str, claim: UUID, tokens: int, cost: Decimal) -> None:
    batch.add(_insert_slot, _slots, {"key": key, "claim": claim, "tokens": tokens, "cost": cost})


def _insert_slot(slots: sa.Table, values: dict[str, Any]) -> sa.Insert:
    return slots.insert().values(values).returning(_slot.key)


def free_slot(batch: Batch, key: str, claim: UUID) -> None:
    batch.add(_delete_slot, _slots, {"key": key, "claim": claim})


def _delete_slot(slots: sa.Table, values: dict[str, Any]) -> sa.UpdateBase:
    return slots.delete().filter_by(**values).returning(_slot.key)


def note_reply(session: Session, key: str, tokens: int) -> None:
    """Move the limit's typical reply towards this one."""
    earlier = sa.func.coalesce(_limit.typical_reply, tokens)
    typical = {"typical_reply": sa.func.round(0.8 * earlier + 0.2 * tokens)}
    session.execute(table_of(SharedLimit).update().filter_by(key=key).values(typical))


def with_waiters(session: Session, keys: list[str]) -> list[str]:
    """Those of these keys that have lately told a step to wait."""
    return [key for (key,) in _REFUSING.run(session.connection(), {"keys": keys})]


def keys_with_lost_slots(session: Session, lease: float) -> list[str]:
    return list(session.scalars(sa.select(_slot.key).where(_is_lost(lease)).distinct()))


def free_lost_slots(session: Session, limit: SharedLimit, lease: float) -> None:
    session.execute(_slots.delete().where(_slot.key == limit.key, _is_lost(lease)))


@cache
def _is_lost(lease_seconds: float) -> sa.ColumnElement[bool]:
    """Its worker is dead, or no longer runs its step."""
    lease = timedelta(seconds=lease_seconds)
    return leases.has_lapsed(_slot.claim, _slot.created_at + lease < NOW, lease)
