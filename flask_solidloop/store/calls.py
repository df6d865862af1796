"""Creates and reads tool calls. Their loop's lock guards them."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any
from uuid import UUID, uuid4

import sqlalchemy as sa

from flask_solidloop.llm.chat import Call
from flask_solidloop.store.compiled import Compiled
from flask_solidloop.store.models import ToolCall
from flask_solidloop.store.models.base import table_of
from flask_solidloop.store.rows import WorkRow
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
    settlement: dict[str, Any] | None
    """An MCP result from outside. It closes the call as soon as the tool is not running."""

    in_doubt: bool
    """Nobody knows whether the last attempt took effect. The next claim asks the tool's policy."""
    failures: int
    reclaims: int
    not_before: datetime | None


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
        attempts=0,
        failures=0,
        reclaims=0,
    )


def still_open(connection: sa.Connection, loop_id: int) -> list[CallRow]:
    rows = _OPEN.run(connection, {"loop_id": loop_id})
    return sorted((CallRow(*row) for row in rows), key=lambda call: call.position)


def read(connection: sa.Connection, call_id: int) -> CallRow:
    return CallRow(*_READ.run(connection, {"id": call_id})[0])
