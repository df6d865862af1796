"""Notices that a provider is down for the whole fleet, probes it, and lets loops back gradually.

A provider has a row only after a transient failure. Each worker knows the keys of those rows, so a
request to a healthy provider costs no query.
"""

from dataclasses import dataclass
from datetime import datetime, timedelta

from sqlalchemy.orm import Session

from flask_solidloop.engine.runtime import Runtime
from flask_solidloop.engine.runtime.logs import logger
from flask_solidloop.store.models import Outage
from flask_solidloop.store.queries import loops, waitlists

FAILURES, LOOPS = 5, 3
"""It is down after that many failures in a row, of that many loops."""
STREAK = timedelta(minutes=1)
"""Failures that are further apart are not in a row."""
BETWEEN_PROBES = timedelta(seconds=2)
LONGEST_PROBE = timedelta(seconds=30)
"""After this, another probe may go, since the first one's worker may have died."""
UNTIL_FALLBACKS_PROBE = timedelta(seconds=15)
"""A turn that could go to a fallback probes only if no waiting turn has for so long."""
LONGEST_HOLD = 300
FORGOTTEN_AFTER = timedelta(minutes=10)
MOST_AT_ONCE = 100


@dataclass(frozen=True, slots=True)
class Down:
    """A provider that takes no request now."""

    waitlist: str
    label: str
    now: datetime


def admit(runtime: Runtime, key: str, *, has_fallback: bool) -> Down | None:
    """`None` if a request may go out, if only as the probe."""
    with runtime.throttling.transaction() as session:
        row, now = _lock(session, key)
        is_down = row.down_since is not None
        extra = UNTIL_FALLBACKS_PROBE if is_down and has_fallback else timedelta(0)
        if now < row.closed_until + extra:
            return _refuse(runtime, row, now)
        if is_down:
            row.closed_until = now + LONGEST_PROBE
    return None


def note_failure(
    runtime: Runtime, key: str, label: str, loop_id: int, hold_seconds: float | None
) -> Down | None:
    """Count a transient failure. `None` if it is still that loop's own."""
    runtime.throttling.troubled_providers |= {key}
    with runtime.throttling.transaction() as session:
        row, now = _lock(session, key)
        if now - row.failed_at > STREAK:
            row.failures, row.loop_ids = 0, []
        row.label, row.failed_at, row.failures = label, now, row.failures + 1
        row.loop_ids = list(dict.fromkeys([*row.loop_ids, loop_id]))[:LOOPS]
        if not row.down_since and row.failures >= FAILURES and len(row.loop_ids) >= LOOPS:
            logger.warning("%s is down. Loops go to their fallbacks, or wait.", label)
            row.down_since = now
        hold = timedelta(seconds=min(hold_seconds or 0, LONGEST_HOLD))
        if not row.down_since:
            row.closed_until = max(row.closed_until, now + hold)
            return None
        row.closed_until = now + max(hold, BETWEEN_PROBES)
        return _refuse(runtime, row, now)


def note_answer(runtime: Runtime, key: str, seconds_ago: float) -> None:
    """The provider has answered a request that went out so long ago."""
    with runtime.throttling.transaction() as session:
        row, now = _lock(session, key)
        row.failures, row.loop_ids = 0, []
        if row.down_since and row.down_since < now - timedelta(seconds=seconds_ago):
            logger.warning("%s is back.", row.label)
            row.down_since, row.closed_until, row.check_at = None, now, now
        if not is_troubled(row, now):
            runtime.throttling.troubled_providers -= {key}
    runtime.throttling.has_news.set()


def is_troubled(row: Outage, now: datetime) -> bool:
    return bool(row.failures or row.down_since or row.closed_until > now)


def check(session: Session, row: Outage) -> None:
    """Wake a probe for this locked row, or else twice as many steps with each second."""
    now = loops.clock(session.connection())
    if not waitlists.has_waiters(session, row):
        quiet = now - max(row.failed_at, row.refused_at or row.failed_at)
        row.check_at = now + max(quiet, timedelta(seconds=0.1))
        if quiet > FORGOTTEN_AFTER:
            session.delete(row)
    elif now < row.closed_until:
        row.check_at = min(row.closed_until, now + BETWEEN_PROBES)
    else:
        seconds_open = min((now - row.closed_until).total_seconds(), 10)
        count = 1 if row.down_since else min(int(2 * 2**seconds_open), MOST_AT_ONCE)
        is_probing = waitlists.wake(session, row, count) and row.down_since
        row.check_at = now + (BETWEEN_PROBES if is_probing else timedelta(seconds=0.5))


def _lock(session: Session, key: str) -> tuple[Outage, datetime]:
    return waitlists.lock(session, Outage, [key])[0], loops.clock(session.connection())


def _refuse(runtime: Runtime, row: Outage, now: datetime) -> Down:
    row.refused_at, row.check_at = now, min(row.check_at, row.closed_until)
    runtime.throttling.has_news.set()
    return Down(waitlists.name_of(row), row.label, now)
