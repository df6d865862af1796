"""Reserves a share of limits for one request or call, and settles it afterwards."""

import random
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from datetime import timedelta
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
from flask_solidloop.store.queries import limit_usage, waitlists
from flask_solidloop.store.queries.batch import Batch

UNKNOWN_REPLY_TOKENS = 16_000
"""Reserved until a key has seen a reply. It is high, so that a first burst cannot overshoot."""
SAMPLED_SHARE = 0.1
"""Of the replies, for the typical size of a limit that nothing waits for."""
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
    _typical_replies: dict[str, int | None] = field(default_factory=dict)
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
        # The whole fleet may wait for these locks, so the usual case writes in one round trip.
        with self.runtime.throttling.transaction() as session:
            usages = []
            for row in waitlists.lock(session, SharedLimit, list(by_key)):
                row.rules = rules[row.key]
                row.woken = max(0, row.woken - (woken_from == waitlists.name_of(row)))
                self._typical_replies[row.key] = row.typical_reply
                usages.append(usage := limit_waiters.Usage(session, row, self._wanted(row)))
                if row.refused_at or row.asked_at < usage.now - timedelta(hours=1):
                    _note_asked(usage)
            # A step that has not waited goes behind those that have.
            if not (full := next((u for u in usages if not u.admits(bool(woken_from))), None)):
                with Batch(session.connection()) as batch:
                    for usage in usages:
                        self._reserve(session, batch, usage)
                self._keys = sorted(by_key)
                return
            _note_asked(full)
            full.row.refused_at = full.row.check_at = full.now
        self.runtime.throttling.has_news.set()
        raise OverLimit(waitlists.name_of(full.row))

    def settle(self, used: Amount) -> None:
        """Free the slots, and put what was used in place of what was reserved."""
        keys, self._keys = self._keys, []
        if not keys:
            return
        try:
            with self.runtime.throttling.transaction() as session:
                batch = Batch(session.connection())
                for key in keys:
                    limit_usage.free_slot(batch, key, self.claim)
                for bucket_id, reserved in self._buckets.items():
                    if used != reserved:
                        more = {n: v - getattr(reserved, n) for n, v in asdict(used).items()}
                        limit_usage.add(batch, bucket_id, more)
                batch.send()
            # After that commit, so that a step which is refused just now finds the room itself.
            with self.runtime.throttling.transaction() as session:
                self._tell_waiters(session, keys, used)
        except sa.exc.SQLAlchemyError as error:
            logger.warning("A limit's slot stays taken for a lease: %s", error.__cause__ or error)

    def _tell_waiters(self, session: Session, keys: list[str], used: Amount) -> None:
        """Lock only the limits that have waiters, or whose typical reply is to change."""
        reply = max(0, used.tokens - self.prompt_tokens)
        is_sample = random.random() < SAMPLED_SHARE
        to_learn = [k for k in keys if used.tokens and (is_sample or not self._typical_replies[k])]
        wanted_keys = {*limit_usage.with_waiters(session, keys), *to_learn}
        for row in waitlists.lock(session, SharedLimit, list(wanted_keys)) if wanted_keys else ():
            if used.tokens:
                earlier = reply if row.typical_reply is None else row.typical_reply
                row.typical_reply = round(0.8 * earlier + 0.2 * reply)
                wanted = self._wanted(row)
                row.asked_tokens, row.asked_cost = wanted.tokens, wanted.cost
            if row.refused_at:
                limit_waiters.check(session, row)
                self.runtime.throttling.has_news.set()

    def _wanted(self, row: SharedLimit) -> Amount:
        if self.cost_with_reply is None:
            return Amount()
        reply = UNKNOWN_REPLY_TOKENS if row.typical_reply is None else row.typical_reply
        return Amount(1, self.prompt_tokens + reply, self.cost_with_reply(reply))

    def _reserve(self, session: Session, batch: Batch, usage: limit_waiters.Usage) -> None:
        key, wanted, now = usage.row.key, usage.asked, usage.now
        limit_usage.take_slot(batch, key, self.claim, wanted.tokens, wanted.cost)
        # In one order, since `settle` changes buckets without the limit's lock.
        for per in sorted({limit.per for limit in usage.limits if limit.per}, key=str):
            assert not isinstance(per, timedelta)
            window = usage.windows.get(str(per))
            age = (now - window.newest_since).total_seconds() if window else None
            if window and age is not None and age < capacity.bucket_seconds(per):
                bucket_id = window.newest_id
            else:
                bucket_id = limit_usage.open_bucket(session, key, str(per), now)
            limit_usage.add(batch, bucket_id, asdict(wanted), capacity.expiry(per, now))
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
