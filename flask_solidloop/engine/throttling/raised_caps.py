"""Notices that the host has changed a cap that steps wait for.

Only an agent knows its caps. Asking it costs far less than waking a step to be refused again.
"""

from datetime import UTC, datetime, timedelta

import sqlalchemy as sa
from sqlalchemy.orm import Session

from flask_solidloop.engine.runtime import Runtime
from flask_solidloop.engine.runtime.agent_settings import setting
from flask_solidloop.engine.throttling import limit_waiters
from flask_solidloop.store.models import Loop, SharedLimit
from flask_solidloop.store.models.base import NOW
from flask_solidloop.store.queries import waitlists
from flask_solidloop.store.queries.queue import JobKind

INTERVAL = timedelta(seconds=50)
MOST_AT_ONCE = 1000

# All keys fall due at the same moment, so that one pass serves them.
_LAST_TICK = sa.func.date_bin(
    INTERVAL, sa.select(NOW).scalar_subquery(), datetime.fromtimestamp(0, UTC)
)
_DUE = sa.select(SharedLimit.key).where(
    SharedLimit.check_at < sa.func.now() + limit_waiters.RECHECK,  # It has an index.
    SharedLimit.refused_at.is_not(None),
    SharedLimit.asked_at < _LAST_TICK,
)
_TAKE_DUE = (
    sa.update(SharedLimit)
    .where(
        SharedLimit.key.in_(
            _DUE.limit(MOST_AT_ONCE).with_for_update(skip_locked=True).correlate(None)
        )
    )
    .values(asked_at=NOW)
    .returning(SharedLimit)
)


def wake_for_changed_caps(runtime: Runtime, session: Session) -> None:
    """Wake one step of each limit whose caps may have changed. It stores the new ones."""
    due = {row.key: (waitlists.name_of(row), row.rules) for row in session.scalars(_TAKE_DUE)}
    firsts = {key: waitlists.parked(session, name, 1) for key, (name, _) in due.items()}
    session.commit()
    for key, jobs in firsts.items():
        for job in jobs:
            is_turn = job.kind is JobKind.TURN
            if not (is_turn and _are_unchanged(runtime, job.loop_id, key, due[key][1])):
                for row in waitlists.lock(session, SharedLimit, [key]):
                    limit_waiters.check(session, row, wake_one=True)
                session.commit()


def _are_unchanged(
    runtime: Runtime, loop_id: int, key: str, rules: list[dict[str, object]]
) -> bool:
    if any(rule["concurrent"] for rule in rules):  # A worker may have died as it freed a slot.
        return False
    with runtime.fresh_session() as session:
        try:
            loop, current = session.get(Loop, loop_id), []
            while loop and loop.status.is_live:
                limits = setting(runtime.agent_of(loop), "limits")
                current += [limit_waiters.stored(each) for each in limits if each.key == key]
                loop = loop.parent
        except Exception:  # The step meets it too, and reports it.
            return False
    return all(rule in current for rule in rules)
