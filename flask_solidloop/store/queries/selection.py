"""Finds the loops that `flask solidloop resume` and `stop` are to act on."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from flask_solidloop.store.queries import loops
from flask_solidloop.store.states import LoopStatus, Reason

Condition = sa.ColumnElement[bool]

_loop = loops.table.c
_ON_PURPOSE = (Reason.REQUESTED, Reason.FROZEN, Reason.FORKED, Reason.REWOUND)


def to_resume(
    agents: Sequence[str], reasons: Sequence[Reason], since: datetime | None
) -> Condition:
    """Leaves out failed children, whose parents are told of the failure and go on."""
    has_failed = (_loop.status == LoopStatus.FAILED) & _loop.parent_id.is_(None)
    return sa.and_(
        has_failed | (_loop.status == LoopStatus.PAUSED),
        _loop.reason.in_(reasons) if reasons else _loop.reason.not_in(_ON_PURPOSE),
        _loop.agent.in_(agents) if agents else sa.true(),
        sa.func.coalesce(_loop.finished_at, _loop.updated_at) >= since if since else sa.true(),
    )


def to_stop(agents: Sequence[str], reasons: Sequence[Reason], since: datetime | None) -> Condition:
    """Takes a failed loop only if its reason is named, since a stop clears its error."""
    unfinished = [status for status in LoopStatus if not status.has_ended]
    return sa.and_(
        _loop.status.in_([*unfinished, LoopStatus.FAILED] if reasons else unfinished),
        _loop.reason.in_(reasons) if reasons else sa.true(),
        _loop.agent.in_(agents) if agents else sa.true(),
        _loop.created_at >= since if since else sa.true(),
    )


def ids(connection: sa.Connection, condition: Condition) -> Sequence[int]:
    """The oldest first, and so a parent before its children."""
    return connection.scalars(sa.select(_loop.id).where(condition).order_by(_loop.id)).all()


def matches(connection: sa.Connection, condition: Condition, loop_id: int) -> bool:
    return bool(connection.scalar(sa.select(sa.exists().where(condition, _loop.id == loop_id))))


def summary(connection: sa.Connection, condition: Condition) -> Sequence[Any]:
    """The `agent`, `status`, `reason` and number of the loops in each such group."""
    group = _loop["agent", "status", "reason"]
    counts = sa.select(*group, sa.func.count()).where(condition).group_by(*group)
    return connection.execute(counts.order_by(*group)).all()


def has_agent(connection: sa.Connection, name: str) -> bool:
    return bool(connection.scalar(sa.select(sa.exists().where(_loop.agent == name))))
