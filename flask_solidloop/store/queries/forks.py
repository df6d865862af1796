"""Copies the start of one loop's history into another."""

from typing import Any
from uuid import uuid4

import sqlalchemy as sa

from flask_solidloop.store.models import attachments
from flask_solidloop.store.models.base import NOW
from flask_solidloop.store.queries import calls, messages
from flask_solidloop.store.queries.batch import Batch
from flask_solidloop.store.states import CallStatus, Role

NOT_RUN = "This call had no result when the conversation was forked, and was not run in the fork."

# Tokens and cost stay behind: they were spent by the original.
_MESSAGE = ("position", "role", "status", "hidden", "is_checkpoint", "text", "parts", "reasoning")
_MESSAGE_DETAILS = (
    "native",
    "output",
    "citations",
    "provider_calls",
    "model",
    "meta",
    "passed_check",
    "created_at",
)
_CALL = ("position", "call_id", "name", "raw_arguments", "edited_arguments", "status", "approved")
_CALL_DETAILS = ("decided_by", "decided_at", "created_at", "started_at", "finished_at")
_CALL_OUTCOME = ("filled_arguments", "idempotency_key", "in_doubt", "attempts", "outside_result")
_CALL_KIND = ("read_only", "preview")


def end_of_turn(connection: sa.Connection, loop_id: int, message_id: int, position: int) -> int:
    """The message's position, or that of the last result in its turn: calls keep their results."""
    call = calls.table.c
    here = sa.select(call.message_id).filter_by(loop_id=loop_id, position=position)
    caller = sa.func.coalesce(here.correlate(None).scalar_subquery(), message_id)
    last = sa.select(sa.func.max(call.position)).where(call.message_id == caller, ~call.is_answer)
    return connection.scalar(last) or position


def copy_history(
    connection: sa.Connection, source: int, fork: int, end: int, checkpoint_id: int | None
) -> dict[int, int]:
    """Up to position `end`, and this checkpoint. Returns each copy's id by its original's."""
    message, call = messages.table.c, calls.table.c
    wanted = (~message.hidden & (message.position <= end)) | (message.id == checkpoint_id)
    columns = message[*_MESSAGE, *_MESSAGE_DETAILS]
    originals = sa.select(message.id, *columns).where(message.loop_id == source, wanted)
    rows = [row._asdict() for row in connection.execute(originals.order_by(message.position))]
    old_ids = [row.pop("id") for row in rows]
    insert = messages.table.insert().returning(message.id, sort_by_parameter_order=True)
    new_ids = connection.scalars(insert, [row | {"loop_id": fork} for row in rows])
    copies = dict(zip(old_ids, new_ids, strict=True))

    made = sa.select(call.message_id, *call[*_CALL, *_CALL_DETAILS, *_CALL_OUTCOME, *_CALL_KIND])
    made = made.filter_by(loop_id=source, is_answer=False)
    for row in connection.execute(made.where(call.position <= end).order_by(call.position)).all():
        if row.message_id not in copies:  # It was rewound.
            continue
        copy: dict[str, Any] = row._asdict()
        copy |= {"loop_id": fork, "message_id": copies[row.message_id], "attempts": 0}
        # The fork's repeat of a call that may have had its effect gets the original's key.
        copy["in_doubt"] = row.attempts > 0 if row.status.is_open else row.in_doubt
        if not copy["in_doubt"]:
            copy["idempotency_key"] = uuid4()
        if row.status.is_open:
            copy |= {"status": CallStatus.CANCELLED, "finished_at": NOW}
            with Batch(connection) as batch:
                messages.append(batch, fork, row.position, Role.TOOL, NOT_RUN)
        connection.execute(calls.table.insert().values(copy))

    digests = attachments.digests_in(part for row in rows for part in row["parts"] or ())
    stored = attachments.table.c
    files = sa.select(sa.literal(fork), stored.digest, stored.data)
    files = files.where(attachments.among(source, digests))
    connection.execute(attachments.table.insert().from_select(list(stored), files))
    return copies
