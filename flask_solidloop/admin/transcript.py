"""A page of a loop's transcript: its messages, each with its tool calls and their results."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from flask_solidloop.admin import selects
from flask_solidloop.admin.rendering import db
from flask_solidloop.admin.selects import call, message
from flask_solidloop.store.states import Role

PAGE = 40
MAX_CALLS = 20
"""Of one message. The list of tool calls has the rest."""
LONGEST_CALL_TEXT = 4000


@dataclass(frozen=True)
class Entry:
    message: Any
    calls: Sequence[Any]
    call_count: int


@dataclass(frozen=True)
class TranscriptPage:
    entries: list[Entry]
    has_earlier: bool
    start: int

    @property
    def open_from(self) -> int:
        """The position of the model's latest message. Entries from there on may still change."""
        turns = (e.message.position for e in self.entries if e.message.role is Role.ASSISTANT)
        return max(turns, default=self.entries[0].message.position if self.entries else self.start)


def read_page(loop_id: int, *, start: int = 0, before: int | None = None) -> TranscriptPage:
    """The last `PAGE` messages from position `start` up to `before`."""
    rows = selects.messages(selects.EXCERPT).where(message.loop_id == loop_id)
    rows = rows.where(message.position >= start, message.role != Role.TOOL)
    if before is not None:
        rows = rows.where(message.position < before)
    found = db().execute(rows.order_by(message.position.desc()).limit(PAGE + 1)).all()
    return TranscriptPage(entries(found[:PAGE][::-1]), len(found) > PAGE, start)


def entries(messages: Sequence[Any]) -> list[Entry]:
    of_message: dict[str, Any] = {"partition_by": call.message_id}
    numbered = (
        sa.select(
            call.id,
            sa.func.row_number().over(**of_message, order_by=call.position).label("number"),
            sa.func.count().over(**of_message).label("siblings"),
        )
        .where(call.message_id.in_([row.id for row in messages]))
        .subquery()
    )
    rows = selects.calls(LONGEST_CALL_TEXT).add_columns(numbered.c.siblings)
    rows = rows.join(numbered, numbered.c.id == call.id).where(numbered.c.number <= MAX_CALLS)
    made = defaultdict(list)
    for row in db().execute(rows.order_by(call.position)):
        made[row.message_id].append(row)
    return [
        Entry(row, made[row.id], made[row.id][0].siblings if made[row.id] else 0)
        for row in messages
    ]


def pending(loop_id: int) -> Sequence[Any]:
    rows = selects.messages(LONGEST_CALL_TEXT).where(message.loop_id == loop_id)
    rows = rows.where(message.due_at.is_not(None)).order_by(message.due_at, message.id)
    return db().execute(rows.limit(PAGE)).all()
