"""Writes messages. Their loop's lock guards them."""

from datetime import datetime, timedelta
from itertools import accumulate
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from flask_solidloop.content import MAX_FILES_BYTES, Content, Part, storable, text_of
from flask_solidloop.store.models import Message, attachments
from flask_solidloop.store.models.base import NOW, interval, table_of
from flask_solidloop.store.queries.batch import Batch
from flask_solidloop.store.queries.compiled import Compiled
from flask_solidloop.store.states import MessageStatus, Role
from flask_solidloop.store.verb_protocol import When

table = table_of(Message)

REFUSAL = "refuses_input"
"""In the `meta` of an answer to a refused message. The user reads it, and the model does not."""
IN_PROMPT = ~table.c.hidden & ~table.c.meta.has_key(sa.literal_column(f"'{REFUSAL}'"))

_IS_PENDING = (table.c.loop_id == sa.bindparam("loop")) & table.c.due_at.is_not(None)
_DUE = Compiled(
    sa.select(table.c.id, table.c.due_at).where(_IS_PENDING).order_by(table.c.due_at, table.c.id)
)
_WITHDRAW = (
    table.update().where(_IS_PENDING).values(status=MessageStatus.CANCELLED, due_at=sa.null())
)


def append(
    batch: Batch, loop_id: int, position: int, role: Role, content: Content, **columns: Any
) -> int:
    """Add a message to the history, and return its id."""
    row = {"loop_id": loop_id, "position": position, "role": role}
    row |= {"status": MessageStatus.COMPLETED, "text": storable(text_of(content))}
    if not isinstance(content, str):
        row["parts"] = attachments.save(batch.connection, loop_id, content)
    return batch.insert(table, row | columns)


def post(
    connection: sa.Connection,
    loop_id: int,
    content: Content,
    key: str | None,
    at: When,
    **columns: Any,
) -> int:
    """Adds a pending user message, unless one that was not withdrawn has this key already."""
    if key is not None:
        has_key = table.update().filter_by(loop_id=loop_id, key=key)
        connection.execute(has_key.filter_by(status=MessageStatus.CANCELLED).values(key=None))
        if earlier := _find_by_key(connection, loop_id, key):
            return int(earlier)
    due_at = sa.func.greatest(NOW, NOW + interval(at) if isinstance(at, timedelta) else at)
    row = {"loop_id": loop_id, "role": Role.USER, "status": MessageStatus.PENDING, "hidden": True}
    row |= {"text": storable(text_of(content)), "key": key, "due_at": due_at, **columns}
    row["parts"] = attachments.save(connection, loop_id, content)
    created = insert(table).values(row).on_conflict_do_nothing().returning(table.c.id)
    return int(connection.scalar(created) or _find_by_key(connection, loop_id, key))


def open_draft(batch: Batch, loop_id: int, position: int) -> int:
    """Add the hidden message that a turn writes. Returns a stand-in id: see `Batch.insert`."""
    row = {"loop_id": loop_id, "position": position, "role": Role.ASSISTANT}
    row |= {"status": MessageStatus.STREAMING, "hidden": True}
    return batch.insert(table, row)


def update(batch: Batch, message_id: int, **values: Any) -> None:
    batch.update(table, message_id, values)


def discard(connection: sa.Connection, message_id: int) -> None:
    connection.execute(table.delete().where(table.c.id == message_id))


def pending(connection: sa.Connection, loop_id: int) -> list[tuple[int, datetime]]:
    """The id and the due time of each, in the order of delivery."""
    return _DUE.run(connection, {"loop": loop_id})


def deliver(batch: Batch, message_id: int, position: int) -> None:
    shown = {"status": MessageStatus.COMPLETED, "hidden": False, "due_at": None}
    update(batch, message_id, position=position, **shown)


def withdraw(connection: sa.Connection, loop_id: int, message_id: int | None = None) -> None:
    """Cancels this pending message, or all of them."""
    which = _WITHDRAW if message_id is None else _WITHDRAW.where(table.c.id == message_id)
    connection.execute(which, {"loop": loop_id})


def hide_from(connection: sa.Connection, loop_id: int, start: int, revision: int) -> None:
    """Take the messages from that position on out of the history."""
    shown = table.update().filter_by(loop_id=loop_id, hidden=False).where(table.c.position >= start)
    connection.execute(shown.values(hidden=True, hidden_in_revision=revision))


def last_in_prompt(connection: sa.Connection, loop_id: int, before: int | None = None) -> Any:
    """Its `id`, `position`, `role`, `is_answer` and `is_withheld`. `None` if there is none."""
    is_whole = table.c.native["paused"].as_string().is_(None)
    is_answer = ((table.c.role == Role.ASSISTANT) & is_whole).label("is_answer")
    is_withheld = table.c.passed_check.is_(False).label("is_withheld")
    last = sa.select(*table.c["id", "position", "role"], is_answer, is_withheld)
    last = last.filter_by(loop_id=loop_id).where(IN_PROMPT).order_by(table.c.position.desc())
    last = last if before is None else last.where(table.c.position < before)
    return connection.execute(last.limit(1)).first()


def attached(connection: sa.Connection, loop_id: int) -> list[Part]:
    """The history's images and documents, each once: the newest that fit in one message."""
    stored = sa.select(table.c.parts).filter_by(loop_id=loop_id, hidden=False)
    stored = stored.where(table.c.parts.is_not(None)).order_by(table.c.position)
    parts = (part for each in connection.scalars(stored) for part in each)
    files = {part["digest"]: part for part in parts if not isinstance(part, str)}
    sizes = attachments.sizes(connection, loop_id, files)
    totals = accumulate(sizes[digest] for digest in reversed(files))
    left_out = sum(total > MAX_FILES_BYTES for total in totals)
    return attachments.load(connection, loop_id, list(files.values())[left_out:])


def status(connection: sa.Connection, message_id: int) -> Any:
    return connection.scalar(sa.select(table.c.status).where(table.c.id == message_id))


def answer(connection: sa.Connection, message_id: int | None) -> tuple[str, Any]:
    """The text of a final answer, and its validated output if the agent has an `output_type`."""
    query = sa.select(table.c.text, table.c.output).where(table.c.id == message_id)
    text, output = connection.execute(query).first() or ("", None)
    return text, output


def _find_by_key(connection: sa.Connection, loop_id: int, key: str | None) -> Any:
    return connection.scalar(sa.select(table.c.id).filter_by(loop_id=loop_id, key=key))
