"""Model turns over time. A range with many messages is sampled, so its cost is bounded."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

import sqlalchemy as sa

from flask_solidloop.admin import formats, rights
from flask_solidloop.admin.rendering import db
from flask_solidloop.admin.selects import CUT_OFF, REFUSED, message
from flask_solidloop.store.models.base import NOW

RANGES = {
    "hour": (timedelta(minutes=2), 30),
    "day": (timedelta(minutes=30), 48),
    "week": (timedelta(hours=4), 42),
    "month": (timedelta(days=1), 30),
}
"""The width of a bar, and how many there are."""
MAX_MESSAGES = 20_000

_EPOCH = datetime(2000, 1, 1, tzinfo=UTC)

_IS_VISIBLE = """(CAST(:tenants AS text[]) IS NULL OR EXISTS (
    SELECT FROM solid_loop.loops WHERE id = loop_id AND tenant = ANY (CAST(:tenants AS text[]))))"""
_HAS_FAILED = f"""status = 'failed' AND role = 'assistant'
    AND coalesce(error, '') <> ALL (:cut_off) AND NOT coalesce(error, '') ^@ '{REFUSED}'"""
# Of each `stride` runs of ten ids, one at a scattered place. Neighbours share a page on disk.
# A fork's copies have no duration, and are no turns.
_TURNS = sa.text(f"""
    SELECT date_bin(:width, created_at, :since) AS bar, count(*) AS turns, sum(cost) AS cost,
           count(*) FILTER (WHERE {_HAS_FAILED}) AS failures,
           percentile_cont(ARRAY[0.5, 0.95]) WITHIN GROUP (ORDER BY duration)
               FILTER (WHERE status = 'completed') AS latency
    FROM solid_loop.messages
    WHERE id = ANY (ARRAY(
        SELECT runs + (hashint8(runs) & 2147483647) % :stride * 10 + generate_series(0, 9)
        FROM generate_series(CAST(:first AS bigint), :last, :stride * CAST(10 AS bigint)) AS runs))
    AND role = 'assistant' AND (duration IS NOT NULL OR status = 'failed')
    AND created_at >= :since AND {_IS_VISIBLE}
    GROUP BY ROLLUP (1)""")
# A sample would miss the few failures that matter most.
_FAILURES = sa.text(f"""
    SELECT date_bin(:width, created_at, :since) AS bar, count(*) AS failures
    FROM (SELECT created_at FROM solid_loop.messages
          WHERE {_HAS_FAILED} AND id >= :first AND {_IS_VISIBLE} LIMIT :most) AS failed
    GROUP BY ROLLUP (1)""")


@dataclass(frozen=True)
class Bar:
    at: datetime
    value: float
    behind: float
    """A paler bar, for the slow end of the latency."""
    label: str


@dataclass(frozen=True)
class Chart:
    name: str
    total: str
    bars: list[Bar]
    write: Callable[[float], str]

    @property
    def top(self) -> float:
        return max(max(bar.value, bar.behind) for bar in self.bars)


@dataclass(frozen=True)
class Series:
    """The aggregates of model turns for each bar of a time range, from which charts are made."""

    rows: dict[datetime | None, Any]
    """By the time of their bar. `None` has the whole range."""
    times: Sequence[datetime]
    stride: int

    def summed(self, name: str, column: str, write: Callable[[Any], str]) -> Chart:
        bars = []
        for at in self.times:
            value = float(getattr(self.rows.get(at), column, 0) or 0) * self.stride
            bars.append(Bar(at, value, 0, write(value)))
        is_known = getattr(self.rows[None], column) is not None
        return self._chart(name, sum(bar.value for bar in bars) if is_known else None, bars, write)

    def latency(self) -> Chart:
        bars = []
        for at in self.times:
            median, slow = (at in self.rows and self.rows[at].latency) or (0, 0)
            label = f"median {formats.span(median)}, 95% within {formats.span(slow)}"
            bars.append(Bar(at, median, slow, label))
        overall = self.rows[None].latency
        return self._chart("Latency, median", overall and overall[0], bars, formats.span)

    def _chart(self, name: str, total: Any, bars: list[Bar], write: Callable[[Any], str]) -> Chart:
        return Chart(name, f"≈ {write(total)}" if self.stride > 1 else write(total), bars, write)


def charts(range_name: str) -> tuple[list[Chart], int]:
    """The overview's charts, and the sampling stride: 1 if every message was read."""
    width, count = RANGES[range_name]
    now, last = db().execute(sa.select(NOW, sa.func.coalesce(sa.func.max(message.id), 0))).one()
    since = now - (now - _EPOCH) % width - (count - 1) * width
    first = _first_id_since(since, last)
    stride = (last - first) // MAX_MESSAGES + 1
    scope = {"width": width, "since": since, "first": first, "last": last, "stride": stride}
    tenants = rights.operator().tenants
    scope |= {"tenants": None if tenants is None else sorted(tenants), "cut_off": CUT_OFF}
    times = [since.astimezone(UTC) + index * width for index in range(count)]
    turns = Series(_by_bar(_TURNS, scope), times, stride)
    failed = _by_bar(_FAILURES, scope | {"most": MAX_MESSAGES})
    failures = Series(failed, times, 1) if failed[None].failures < MAX_MESSAGES else turns
    return [
        turns.summed("Turns", "turns", formats.number),
        turns.summed("Cost", "cost", formats.money),
        failures.summed("Failed turns", "failures", formats.number),
        turns.latency(),
    ], stride


def _by_bar(query: sa.TextClause, scope: dict[str, Any]) -> dict[datetime | None, Any]:
    return {row.bar and row.bar.astimezone(UTC): row for row in db().execute(query, scope)}


def _first_id_since(since: datetime, last: int) -> int:
    """The first message id since that time, by bisection: an index would slow every step."""

    def is_within(message_id: int) -> bool:
        turn = sa.select(message.created_at).where(message.duration.is_not(None))
        at = db().scalar(turn.where(message.id >= message_id).order_by(message.id).limit(1))
        return at is None or at >= since

    return bisect_left(range(last + 1), True, key=is_within)
