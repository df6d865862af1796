"""Reserves a share of limits for one request or call, and settles it afterwards."""

import random
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from datetime import timedelta
from decimal import Decimal
from typing import Any, TypeAlias
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.orm import Session

from flask_solidloop.engine.runtime import Runtime
from flask_solidloop.engine.runtime.logs import logger
from flask_solidloop.engine.throttling import capacity, limit_waiters
from flask_solidloop.engine.throttling.capacity import Amount
from flask_solidloop.errors import ConfigurationError
from flask_solidloop.limits import Limit
from flask_solidloop.store.models import SharedLimit
from flask_solidloop.store.queries import limit_usage, waitlists
from flask_solidloop.store.queries.batch import Batch

UNKNOWN_REPLY_TOKENS = 16_000
"""Reserved until a key has seen a reply. It is high, so that a first burst cannot overshoot."""
SPARE_ROOM = 10
"""Requests that must still fit after one that was reserved without the lock."""
SAMPLED_SHARE = 0.1
"""Of the replies, for the typical size of a limit that nothing waits for."""
LONGEST_WAIT = 86_400
"""Seconds after which a waiting step asks again, even if nothing has woken it."""
_HOUR = timedelta(hours=1)

Rules: TypeAlias = dict[str, list[dict[str, Any]]]
"""By key: its limits, as they are stored."""


class OverLimit(Exception):
    def __init__(self, waitlist: str) -> None:
        self.waitlist = waitlist


@dataclass(eq=False)
class Reservation:
    """One request's or call's share. `take` it just before that goes out, and then `settle` it."""

    runtime: Runtime
    claim: UUID
    prompt_tokens: int = 0
    cost_with_reply: Callable[[int], Decimal] | None = None
    """Of a model request: its cost, given the tokens of its reply."""
    _rows: list[SharedLimit] = field(default_factory=list)
    _buckets: dict[int, Amount] = field(default_factory=dict)

    def take(self, limits: Iterable[Limit], woken_from: str | None) -> None:
        """Reserve from all the limits, or from none and raise `OverLimit`."""
        by_key: dict[str, list[Limit]] = defaultdict(list)
        for limit in dict.fromkeys(limits):
            self._require_fit(limit)
            by_key[limit.key].append(limit)
        if not by_key:
            return
        rules = {key: [*map(limit_waiters.stored, each)] for key, each in by_key.items()}
        if not self._take_without_lock(rules):
            self._take_with_lock(rules, woken_from)

    def _take_without_lock(self, rules: Rules) -> bool:
        """For limits that are far from full, since a lock has the whole fleet wait for one thread.

        It reserves first and counts afterwards, so of two such steps the later sees the other. The
        spare room is for the one step that may hold the lock meanwhile.
        """
        with self.runtime.throttling.transaction(autocommit=True) as session:
            known = sa.select(SharedLimit).where(SharedLimit.key.in_(rules))
            rows = session.scalars(known.order_by(SharedLimit.key.collate("C"))).all()
            if {row.key: row.rules for row in rows if not row.refused_at} != rules:
                return False
            before = [limit_waiters.Usage(session, row, self._wanted(row)) for row in rows]
            if any(u.room < 2 * SPARE_ROOM or u.row.asked_at < u.now - _HOUR for u in before):
                return False
            self._reserve(session, before)
            after = [limit_waiters.Usage(session, u.row, u.asked) for u in before]
            is_fresh = after[-1].now - before[0].now < timedelta(seconds=0.5)
            if is_fresh and all(usage.room >= SPARE_ROOM for usage in after):
                return True
        self.settle(Amount(requests=0))
        return False

    def _take_with_lock(self, rules: Rules, woken_from: str | None) -> None:
        with self.runtime.throttling.transaction() as session:
            usages = []
            for row in waitlists.lock(session, SharedLimit, list(rules)):
                row.rules = rules[row.key]
                row.woken = max(0, row.woken - (woken_from == waitlists.name_of(row)))
                usages.append(usage := limit_waiters.Usage(session, row, self._wanted(row)))
                if row.refused_at or row.asked_at < usage.now - _HOUR:
                    _note_asked(usage)
            # A step that has not waited goes behind those that have.
            if not (full := next((u for u in usages if not u.admits(bool(woken_from))), None)):
                return self._reserve(session, usages)
            _note_asked(full)
            full.row.refused_at = full.row.check_at = full.now
        self.runtime.throttling.has_news.set()
        raise OverLimit(waitlists.name_of(full.row))

    def settle(self, used: Amount) -> None:
        """Free the slots, and put what was used in place of what was reserved."""
        rows, self._rows, buckets, self._buckets = self._rows, [], self._buckets, {}
        if not rows:
            return
        try:
            with self.runtime.throttling.transaction(autocommit=True) as session:
                with Batch(session.connection()) as batch:
                    for row in rows:
                        limit_usage.free_slot(batch, row.key, self.claim)
                    for bucket_id, reserved in buckets.items():
                        more = {n: v - getattr(reserved, n) for n, v in asdict(used).items()}
                        limit_usage.add(batch, bucket_id, more)
                reply = max(0, used.tokens - self.prompt_tokens)
                for row in rows if used.tokens else ():
                    if not row.typical_reply or row.refused_at or random.random() < SAMPLED_SHARE:
                        limit_usage.note_reply(session, row.key, reply)
                # Read last, so that a step which is refused just now finds the room itself.
                awaited = limit_usage.with_waiters(session, [row.key for row in rows])
            if awaited:
                self._wake_waiters(awaited, used)
        except sa.exc.SQLAlchemyError as error:
            logger.warning("A limit's slot stays taken for a lease: %s", error.__cause__ or error)

    def _wake_waiters(self, keys: list[str], used: Amount) -> None:
        with self.runtime.throttling.transaction() as session:
            for row in waitlists.lock(session, SharedLimit, keys):
                if used.tokens:
                    wanted = self._wanted(row)
                    row.asked_tokens, row.asked_cost = wanted.tokens, wanted.cost
                limit_waiters.check(session, row)
        self.runtime.throttling.has_news.set()

    def _wanted(self, row: SharedLimit) -> Amount:
        if self.cost_with_reply is None:
            return Amount()
        reply = UNKNOWN_REPLY_TOKENS if row.typical_reply is None else row.typical_reply
        return Amount(1, self.prompt_tokens + reply, self.cost_with_reply(reply))

    def _reserve(self, session: Session, usages: list[limit_waiters.Usage]) -> None:
        self._rows = [usage.row for usage in usages]
        with Batch(session.connection()) as batch:
            for usage in usages:
                self._reserve_one(session, batch, usage)

    def _reserve_one(self, session: Session, batch: Batch, usage: limit_waiters.Usage) -> None:
        key, wanted, now = usage.row.key, usage.asked, usage.now
        limit_usage.take_slot(batch, key, self.claim, wanted.tokens, wanted.cost)
        # In one order, since buckets are also changed without the limit's lock.
        for per in sorted({limit.per for limit in usage.limits if limit.per}, key=str):
            assert not isinstance(per, timedelta)
            window, expiry = usage.windows.get(str(per)), capacity.expiry(per, now)
            age = (now - window.newest_since).total_seconds() if window else None
            if window and age is not None and age < capacity.bucket_seconds(per):
                bucket_id = window.newest_id
            else:
                bucket_id = limit_usage.open_bucket(session, key, str(per), now, expiry)
            limit_usage.add(batch, bucket_id, asdict(wanted), expiry)
            self._buckets[bucket_id] = wanted

    def _require_fit(self, limit: Limit) -> None:
        cost = self.cost_with_reply(0) if self.cost_with_reply else Decimal(0)
        for name, cap in capacity.caps_of(limit).items():
            if (least := getattr(Amount(1, self.prompt_tokens, cost), name)) > cap:
                raise ConfigurationError(
                    f"The limit {limit.key!r} has {name}={cap}, and this request alone needs about "
                    f"{least}. Raise the limit, and resume the loop."
                )


def _note_asked(usage: limit_waiters.Usage) -> None:
    row, asked = usage.row, usage.asked
    row.asked_at, row.asked_tokens, row.asked_cost = usage.now, asked.tokens, asked.cost
