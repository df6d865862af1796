"""Reads how far a loop has come since a viewer last looked."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sa

from flask_solidloop.store.models import live_text
from flask_solidloop.store.queries import calls, loops, messages
from flask_solidloop.store.queries.live import HELD, Chunk
from flask_solidloop.store.states import LoopStatus, Role, WaitingFor, is_at_rest

LONGEST_RESULT = 10_000

_loop, _message, _call, _chunk = loops.table.c, messages.table.c, calls.table.c, live_text.c

_STANDING = sa.select(*_loop["revision", "status", "waiting_for", "draft_id"]).where(
    _loop.id == sa.bindparam("loop")
)
_KIND = sa.func.replace(_chunk.kind, HELD, "")
_ALL_CHUNKS = (
    sa.select(_chunk.message_id, _KIND, _chunk.start, _chunk.text)
    .where(_chunk.message_id == sa.bindparam("draft"))
    .where(
        (_KIND == "content") & (_chunk.start >= sa.bindparam("content"))
        | (_KIND == "reasoning") & (_chunk.start >= sa.bindparam("reasoning"))
    )
    .order_by(_chunk.kind.desc(), _chunk.start)
)
_PUBLIC_CHUNKS = _ALL_CHUNKS.where(~_chunk.kind.startswith(HELD))
_SAID = (_message.loop_id == sa.bindparam("loop"), ~_message.hidden)
_BY_A_PERSON = (_message.role == Role.USER) & ~_message.meta.has_key("generated")
_LAST_ASKED = sa.select(sa.func.max(_message.position)).where(*_SAID, _BY_A_PERSON)
_MESSAGES = (
    sa.select(*_message["id", "position", "role", "text", "reasoning"])
    .where(*_SAID, (_message.role == Role.ASSISTANT) | _BY_A_PERSON)
    .where(_message.position >= sa.bindparam("start"))
)
_CALLS = (
    sa.select(*_call["id", "position", "message_id", "name", "status"])
    .add_columns(_call.raw_arguments, _call.edited_arguments)
    .add_columns(sa.func.substr(_message.text, 1, LONGEST_RESULT).label("result"))
    .outerjoin_from(
        calls.table,
        messages.table,
        (_message.loop_id == _call.loop_id) & (_message.position == _call.position),
    )
    .where(_call.loop_id == sa.bindparam("loop"), _call.position >= sa.bindparam("start"))
)


@dataclass(frozen=True, slots=True)
class Shown:
    """How much of one text a viewer has. The checksum tells whether the final text begins so."""

    length: int = 0
    checksum: int = 0


@dataclass(frozen=True, slots=True)
class Cursor:
    """Where a viewer stands. It is the id of an SSE event, so any process can go on from it."""

    revision: int = 0
    position: int = 0
    """The first place in the history that may still bring news."""
    message_id: int = 0
    """The message that the viewer has a part of."""
    content: Shown = Shown()
    reasoning: Shown = Shown()


@dataclass(slots=True)
class Progress:
    revision: int
    status: LoopStatus
    waiting_for: WaitingFor | None
    draft_id: int | None
    asked_at: int = 0
    """For a new viewer, the position of the last user message. What is before it is the past."""
    messages: Sequence[Any] = ()
    calls: Sequence[Any] = ()
    chunks: list[Chunk] = field(default_factory=list)

    @property
    def is_at_rest(self) -> bool:
        return is_at_rest(self.status, self.waiting_for)


def read(
    connection: sa.Connection, loop_id: int, cursor: Cursor, include: Collection[str]
) -> Progress | None:
    """`None` if the loop is gone. The connection must not have begun its transaction."""
    connection.execution_options(isolation_level="REPEATABLE READ")  # One moment, in four reads.
    standing = connection.execute(_STANDING, {"loop": loop_id}).first()
    if standing is None:
        return None
    progress = Progress(*standing)
    if progress.revision != cursor.revision:
        since = {"loop": loop_id, "start": cursor.position}
        progress.messages = connection.execute(_MESSAGES, since).all()
        if not cursor.position:
            progress.asked_at = connection.scalar(_LAST_ASKED, since) or 0
        if "tools" in include:
            since["start"] = max(cursor.position, progress.asked_at)
            progress.calls = connection.execute(_CALLS, since).all()
    if progress.draft_id:
        had = cursor if cursor.message_id == progress.draft_id else Cursor()
        offsets = {
            "content": had.content.length if "text" in include else None,
            "reasoning": had.reasoning.length if "reasoning" in include else None,
        }
        # Only the admin can ask for "revision".
        chunks = _ALL_CHUNKS if "revision" in include else _PUBLIC_CHUNKS
        rows = connection.execute(chunks, {"draft": progress.draft_id, **offsets})
        progress.chunks = [Chunk(*row) for row in rows]
    return progress
