"""Creates and reads tool calls. Their loop's lock guards them."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any
from uuid import UUID, uuid4

import sqlalchemy as sa

from flask_solidloop.llm.chat import Call
from flask_solidloop.store.models import ToolCall
from flask_solidloop.store.models.base import table_of
from flask_solidloop.store.queries import loops, messages
from flask_solidloop.store.queries.compiled import Compiled
from flask_solidloop.store.queries.rows import CallRow
from flask_solidloop.store.states import CallStatus

table = table_of(ToolCall)


_ROWS = sa.select(*CallRow.columns())
_READ = Compiled(_ROWS.where(table.c.id == sa.bindparam("id")))
_IS_OPEN = sa.and_(
    table.c.loop_id == sa.bindparam("loop_id"),
    table.c.finished_at.is_(None),
    table.c.id != sa.all_(sa.bindparam("known", type_=sa.ARRAY(sa.BigInteger))),
)
_OPEN = Compiled(_ROWS.where(_IS_OPEN))


def _representatives() -> Compiled:
    call, now = table.c, sa.bindparam("now", type_=table.c.due_at.type)
    is_unblocked = (call.status == CallStatus.PENDING) & ~call.sequential & ~call.exclusive
    may_start = is_unblocked & sa.bindparam("is_live", type_=sa.Boolean)
    needs_job = call.due_at.is_(None) & (may_start | call.expires_at.is_not(None))
    needs_attention = needs_job | (call.expires_at <= now) | call.child_id.is_not(None)
    waits = call.due_at.is_(None), call.not_before > now, call.waits_on
    firsts = sa.select(sa.func.min(call.position)).where(_IS_OPEN).correlate(None)
    firsts = firsts.group_by(
        call.status, call.exclusive, *waits, sa.case((needs_attention, call.id))
    )
    positions = sa.any_(sa.func.array(firsts.scalar_subquery()))
    return Compiled(_ROWS.filter_by(loop_id=sa.bindparam("loop_id"), position=positions))


_REPRESENTATIVES = _representatives()


def new(call: Call, *, loop_id: int, message_id: int, position: int, **flags: bool) -> CallRow:
    """`flags` are those of `CallRow` that may be true."""
    off = ["sequential", "exclusive", "read_only", "has_key", "is_answer"]
    return CallRow.new(
        **dict.fromkeys(off, False) | flags,
        loop_id=loop_id,
        message_id=message_id,
        position=position,
        call_id=call.id,
        name=call.name,
        raw_arguments=call.arguments,
        status=CallStatus.PENDING,
        idempotency_key=uuid4(),
        approved=False,
        in_doubt=False,
        lost_writes=False,
        attempts=0,
        failures=0,
        reclaims=0,
    )


def read(connection: sa.Connection, call_id: int) -> CallRow | None:
    return next((CallRow(*row) for row in _READ.run(connection, {"id": call_id})), None)


def all_open(connection: sa.Connection, loop_id: int, known: list[int]) -> list[CallRow]:
    """The loop's open calls, except those with an id in `known`."""
    return [CallRow(*row) for row in _OPEN.run(connection, {"loop_id": loop_id, "known": known})]


def representatives(
    connection: sa.Connection, loop_id: int, known: list[int], *, now: datetime, is_live: bool
) -> list[CallRow]:
    """As few of `all_open` as `advance` needs, so that a turn of 1,000 calls is not read whole.

    Those are the calls that need a job, have expired or wait for a child, and of the others the
    first in each state.
    """
    values = {"loop_id": loop_id, "known": known, "now": now, "is_live": is_live}
    return [CallRow(*row) for row in _REPRESENTATIVES.run(connection, values)]


def questions_in(connection: sa.Connection, loop_id: int) -> Sequence[Any]:
    """The `id` and `question` of each call of this loop or a descendant that awaits an answer."""
    asking = sa.select(table.c.id, table.c.question).filter_by(status=CallStatus.AWAITING_ANSWER)
    return connection.execute(asking.where(is_in_family(loop_id)).order_by(table.c.id)).all()


def with_effect(loop_id: int, start: int) -> sa.Select[Any]:
    """The names of the history's calls, from that position on, that may have changed something."""
    call, made_by = table.c, messages.table.c
    has_run = (call.attempts > 0) | (call.status == CallStatus.COMPLETED) | call.in_doubt
    names = sa.select(call.name).join(messages.table, made_by.id == call.message_id)
    names = names.where(call.loop_id == loop_id, call.position >= start, ~made_by.hidden)
    return names.where(has_run, ~call.read_only, ~call.is_answer).order_by(call.position)


def with_unknown_outcome(connection: sa.Connection, root_id: int) -> list[CallRow]:
    """The closed calls of this family that are `in_doubt`, the oldest first."""
    rows = connection.execute(_ROWS.where(_has_unknown_outcome(root_id)).order_by(table.c.id))
    return [CallRow(*row) for row in rows]


def mark_outcome_known(connection: sa.Connection, root_id: int, key: UUID) -> None:
    same_act = table.update().where(_has_unknown_outcome(root_id), table.c.idempotency_key == key)
    connection.execute(same_act.values(in_doubt=False))


def _has_unknown_outcome(root_id: int) -> sa.ColumnElement[bool]:
    is_unanswered = table.c.status.in_([CallStatus.FAILED, CallStatus.CANCELLED])
    return is_in_family(root_id) & table.c.in_doubt & is_unanswered & ~table.c.has_key


def is_in_family(loop_id: int) -> sa.ColumnElement[bool]:
    """Whether a call is of this loop or of a descendant."""
    below = sa.select(loops.descendants(loop_id).c.id)
    return table.c.loop_id.in_(sa.union_all(below, sa.select(sa.literal(loop_id))))
