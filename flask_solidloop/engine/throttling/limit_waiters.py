"""Decides whether a limit has room, and wakes as many of its waiting steps as fit."""

from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any

from sqlalchemy.orm import Session

from flask_solidloop.engine.throttling import capacity
from flask_solidloop.engine.throttling.capacity import Amount
from flask_solidloop.limits import LONGEST_WINDOW, Limit
from flask_solidloop.store.models import SharedLimit
from flask_solidloop.store.queries import limit_usage, loops, waitlists

MOST_AT_ONCE = 100
ARRIVAL = timedelta(seconds=2)
"""How long room is kept for woken steps. They may be queued behind others."""
RECHECK = timedelta(minutes=10)
"""How often a step is woken although there seems to be no room. It may want less than the last."""


def stored(limit: Limit) -> dict[str, Any]:
    return vars(limit) | {"cost": None if limit.cost is None else str(limit.cost)}


def _restored(rule: Any) -> Limit:
    return Limit(**rule | {"cost": rule["cost"] and Decimal(rule["cost"])})


class Usage:
    """How much of a limit is in use."""

    def __init__(self, session: Session, row: SharedLimit, asked: Amount | None = None) -> None:
        self._session, self.row = session, row
        self.limits = [_restored(rule) for rule in row.rules]
        self.now, self.slots, self.windows = limit_usage.read(session, row.key)
        self.asked = asked or Amount(1, row.asked_tokens, row.asked_cost)
        self.room = capacity.room(self.limits, self.windows, self.slots.taken, self.asked)
        self.promised = row.woken if self.now < row.woken_at + ARRIVAL else 0
        """How much of the room is for steps that have been woken."""

    def admits(self, has_waited: bool) -> bool:
        if has_waited or not self.row.refused_at:
            return self.room > 0
        return self.room > self.promised and not waitlists.has_waiters(self._session, self.row)


def check(session: Session, row: SharedLimit, *, wake_one: bool = False) -> None:
    """Wake the steps that fit in this locked limit, and set the time of the next check."""
    now = loops.clock(session.connection())
    if not waitlists.has_waiters(session, row):
        return _check_unwanted(session, row, now)
    usage = Usage(session, row)
    recheck_at = row.woken_at + RECHECK
    wanted = max(usage.room - usage.promised, wake_one or recheck_at <= now)
    woken = waitlists.wake(session, row, int(min(wanted, MOST_AT_ONCE))) if wanted else 0
    if woken:
        row.woken, row.woken_at, recheck_at = usage.promised + woken, now, now + RECHECK
    times = [recheck_at, *(window.first_expiry for window in usage.windows.values())]
    if wanted > woken:
        times.append(now)
    elif row.woken and now < row.woken_at + ARRIVAL:
        times.append(row.woken_at + ARRIVAL)
    row.refused_at, row.check_at = now, max(min(times), now + timedelta(seconds=0.05))
    return None


def _check_unwanted(session: Session, row: SharedLimit, now: datetime) -> None:
    forgotten_at = row.asked_at + LONGEST_WINDOW + timedelta(days=1)
    if row.refused_at and (since := now - row.refused_at) < timedelta(hours=1):
        # A refused step joins the list only with its commit, which may wait for its loop's lock.
        row.check_at = now + max(since, timedelta(seconds=0.1))
    elif now < forgotten_at:
        row.refused_at, row.check_at = None, forgotten_at
    else:
        session.delete(row)
