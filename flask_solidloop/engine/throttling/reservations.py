"""Reserves a share of limits for one request or call, and settles it afterwards."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from datetime import datetime, timedelta
from decimal import Decimal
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
from flask_solidloop.store.queries import limit_usage, loops, waitlists

UNKNOWN_REPLY_TOKENS = 16_000
"""Reserved until a key has seen a reply. It is high, so that a first burst cannot overshoot."""
LONGEST_WAIT = 86_400
"""Seconds after which a waiting step asks again, even if nothing has woken it."""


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
    _keys: list[str] = field(default_factory=list)
    _buckets: dict[int, Amount] = field(default_factory=dict)

    def take(self, limits: Iterable[Limit], woken_from: str | None) -> None:
        """Reserve from all the limits, or from none and raise `OverLimit`."""
        by_key: dict[str, list[Limit]] = defaultdict(list)
        for limit in dict.fromkeys(limits):
            self._require_fit(limit)
            by_key[limit.key].append(limit)
        if not by_key:
            return
        with self.runtime.throttling.transaction() as session:
            rows = waitlists.lock(session, SharedLimit, list(by_key))
            now = loops.clock(session.connection())
            for row in rows:
                wanted = self._wanted(row)
                row.rules = [limit_waiters.stored(limit) for limit in by_key[row.key]]
                row.asked_at, row.asked_tokens, row.asked_cost = now, wanted.tokens, wanted.cost
                row.woken = max(0, row.woken - (woken_from == waitlists.name_of(row)))
            usages = [limit_waiters.Usage(session, row, now) for row in rows]
            # A step that has not waited goes behind those that have.
            if not (full := next((u for u in usages if not u.admits(bool(woken_from))), None)):
                for usage in usages:
                    self._reserve(session, usage, now)
                self._keys = list(by_key)
                return
            full.row.refused_at = full.row.check_at = now
        self.runtime.throttling.has_news.set()
        raise OverLimit(waitlists.name_of(full.row))

    def settle(self, used: Amount) -> None:
        """Free the slots, and put what was used in place of what was reserved."""
        keys, self._keys = self._keys, []
        if not keys:
            return
        try:
            with self.runtime.throttling.transaction() as session:
                rows = waitlists.lock(session, SharedLimit, keys)
                limit_usage.free_slots(session, keys, self.claim)
                for bucket_id, reserved in self._buckets.items():
                    if used != reserved:
                        more = {n: v - getattr(reserved, n) for n, v in asdict(used).items()}
                        limit_usage.add(session, bucket_id, more)
                for row in rows:
                    if used.tokens:
                        reply = max(0, used.tokens - self.prompt_tokens)
                        earlier = reply if row.typical_reply is None else row.typical_reply
                        row.typical_reply = round(0.8 * earlier + 0.2 * reply)
                        wanted = self._wanted(row)
                        row.asked_tokens, row.asked_cost = wanted.tokens, wanted.cost
                    if row.refused_at:
                        limit_waiters.check(session, row)
                        self.runtime.throttling.has_news.set()
        except sa.exc.SQLAlchemyError as error:
            logger.warning("A limit's slot stays taken for a lease: %s", error.__cause__ or error)

    def _wanted(self, row: SharedLimit) -> Amount:
        if self.cost_with_reply is None:
            return Amount()
        reply = UNKNOWN_REPLY_TOKENS if row.typical_reply is None else row.typical_reply
        return Amount(1, self.prompt_tokens + reply, self.cost_with_reply(reply))

    def _reserve(self, session: Session, usage: limit_waiters.Usage, now: datetime) -> None:
        key, wanted = usage.row.key, usage.asked
        limit_usage.take_slot(session, key, self.claim, wanted.tokens, wanted.cost)
        for per in {limit.per for limit in usage.limits if limit.per}:
            assert not isinstance(per, timedelta)
            window = usage.windows.get(str(per))
            age = (now - window.newest_since).total_seconds() if window else None
            if window and age is not None and age < capacity.bucket_seconds(per):
                bucket_id = window.newest_id
            else:
                bucket_id = limit_usage.open_bucket(session, key, str(per), now)
            limit_usage.add(session, bucket_id, asdict(wanted), capacity.expiry(per, now))
            self._buckets[bucket_id] = wanted

    def _require_fit(self, limit: Limit) -> None:
        cost = self.cost_with_reply(0) if self.cost_with_reply else Decimal(0)
        for name, cap in capacity.caps_of(limit).items():
            if (least := getattr(Amount(1, self.prompt_tokens, cost), name)) > cap:
                raise ConfigurationError(
                    f"The limit {limit.key!r} has {name}={cap}, and this request alone needs about "
                    f"{least}. Raise the limit, and resume the loop."
                )
