"""Creates and reads tool calls. Their loop's lock guards them."""

from copy import deepcopy
from dataclasses import dataclass
from datetime import datetime
from typing import Any
from uuid import UUID, uuid4

import sqlalchemy as sa

from flask_solidloop.llm.arguments import parse_arguments
from flask_solidloop.llm.chat import Call
from flask_solidloop.store.models import ToolCall
from flask_solidloop.store.models.base import table_of
from flask_solidloop.store.queries import loops
from flask_solidloop.store.queries.compiled import Compiled
from flask_solidloop.store.queries.rows import WorkRow
from flask_solidloop.store.states import CallStatus

table = table_of(ToolCall)


@dataclass(eq=False)
class CallRow(WorkRow):
    table = table

    loop_id: int
    message_id: int
    position: int
    call_id: str
    name: str
    raw_arguments: str
    edited_arguments: dict[str, Any] | None
    filled_arguments: str | None
    """The JSON that is or was up for approval: the edit or the model's, with defaults filled in."""
    idempotency_key: UUID
    sequential: bool
    """It waits until the calls before it have their results."""
    exclusive: bool
    """It may write to the app's database, so it runs beside no other such call of its turn."""

    status: CallStatus
    attempts: int
    duration: float | None
    error: str | None
    started_at: datetime | None
    finished_at: datetime | None

    approved: bool
    decided_by: str | None
    decided_at: datetime | None
    child_id: int | None
    expires_at: datetime | None
    """When a deferred call times out."""
    asks_person: bool | None
    """Whether a person hears of that timeout, and not the model. `None`: if it was approved."""
    settlement: dict[str, Any] | None
    """The MCP result that closes the call, once it has passed the tool middleware."""
    outside_result: dict[str, Any] | None
    """One from `complete` or `fail` that came while the tool ran, or too late."""

    in_doubt: bool
    """Its effect is unknown. If it is open, the next claim applies the tool's `if_interrupted`.
    If it is closed, the model's repeat of it gets its idempotency key."""
    lost_writes: bool
    """What its last attempt wrote was rolled back, so no `outside_result` may complete it."""
    failures: int
    reclaims: int
    not_before: datetime | None

    @property
    def arguments(self) -> dict[str, Any] | None:
        """A new copy of what the tool runs with. `None` unless that is one whole JSON object."""
        if self.filled_arguments is None and self.edited_arguments is not None:
            return deepcopy(self.edited_arguments)
        return parse_arguments(self.filled_arguments or self.raw_arguments)


_ROWS = sa.select(*CallRow.columns())
_READ = Compiled(_ROWS.where(table.c.id == sa.bindparam("id")))
_OPEN = Compiled(
    _ROWS.where(table.c.loop_id == sa.bindparam("loop_id"), table.c.finished_at.is_(None))
)


def new(
    call: Call, *, loop_id: int, message_id: int, position: int, sequential: bool, exclusive: bool
) -> CallRow:
    return CallRow.new(
        loop_id=loop_id,
        message_id=message_id,
        position=position,
        call_id=call.id,
        name=call.name,
        raw_arguments=call.arguments,
        status=CallStatus.PENDING,
        idempotency_key=uuid4(),
        sequential=sequential,
        exclusive=exclusive,
        approved=False,
        in_doubt=False,
        lost_writes=False,
        attempts=0,
        failures=0,
        reclaims=0,
    )


def still_open(connection: sa.Connection, loop_id: int) -> list[CallRow]:
    rows = _OPEN.run(connection, {"loop_id": loop_id})
    return sorted((CallRow(*row) for row in rows), key=lambda call: call.position)


def read(connection: sa.Connection, call_id: int) -> CallRow:
    return CallRow(*_READ.run(connection, {"id": call_id})[0])


def with_unknown_outcome(connection: sa.Connection, root_id: int) -> list[CallRow]:
    """The closed calls of this family that are `in_doubt`, the oldest first."""
    rows = connection.execute(_ROWS.where(_has_unknown_outcome(root_id)).order_by(table.c.id))
    return [CallRow(*row) for row in rows]


def mark_outcome_known(connection: sa.Connection, root_id: int, key: UUID) -> None:
    same_act = table.update().where(_has_unknown_outcome(root_id), table.c.idempotency_key == key)
    connection.execute(same_act.values(in_doubt=False))


def _has_unknown_outcome(root_id: int) -> sa.ColumnElement[bool]:
    below = sa.select(loops.descendants(root_id).c.id)
    family = sa.union_all(below, sa.select(sa.literal(root_id)))
    is_unanswered = table.c.status.in_([CallStatus.FAILED, CallStatus.CANCELLED])
    return table.c.loop_id.in_(family) & table.c.in_doubt & is_unanswered
