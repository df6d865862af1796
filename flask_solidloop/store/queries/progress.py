"""Reads how far a loop has come since a viewer last looked."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sa

from flask_solidloop.store.models import live_text
from flask_solidloop.store.queries import calls, live, loops, messages
from flask_solidloop.store.queries.live import HELD, Chunk
from flask_solidloop.store.states import LoopStatus, Role, WaitingFor, is_at_rest

LONGEST_RESULT = 10_000
SMALL_PAGE, LARGE_PAGE = 16 * 2**10, 2**20
"""About how many bytes one read returns. Only a large page takes a message that is larger still."""
_ROW_BYTES = 200

_loop, _message, _call, _chunk = loops.table.c, messages.table.c, calls.table.c, live_text.c

_STANDING = sa.select(
    *_loop["revision", "status", "waiting_for", "draft_id", "hid_in_revision"]
).where(_loop.id == sa.bindparam("loop"))
_NEWLY_HIDDEN = sa.select(_message.id).where(
    _message.loop_id == sa.bindparam("loop"),
    _message.hidden_in_revision > sa.bindparam("revision"),
    _message.position < sa.bindparam("position"),
    _message.role != Role.TOOL,
)
_KIND = sa.func.replace(_chunk.kind, HELD, "")
_OFFSET = sa.case(
    (_KIND == "content", sa.bindparam("content", type_=sa.BigInteger)),
    else_=sa.bindparam("reasoning", type_=sa.BigInteger),
)
_ALL_CHUNKS = (
    sa.select(_chunk.message_id, _KIND, _chunk.start, _chunk.text)
    .where(_chunk.message_id == sa.bindparam("draft"))
    .where(_chunk.start >= _OFFSET)
    .where(_chunk.start < sa.bindparam("span", type_=sa.BigInteger) + _OFFSET)
    .order_by(_chunk.kind.desc(), _chunk.start)
)
_PUBLIC_CHUNKS = _ALL_CHUNKS.where(~_chunk.kind.startswith(HELD))
_SAID = (_message.loop_id == sa.bindparam("loop"), ~_message.hidden)
_BY_A_PERSON = (_message.role == Role.USER) & ~_message.meta.has_key("generated")
_LAST_ASKED = sa.select(sa.func.max(_message.position)).where(*_SAID, _BY_A_PERSON)
_WANTS_TEXT = sa.case(
    (_message.role == Role.USER, sa.bindparam("user", type_=sa.Boolean)),
    else_=sa.bindparam("answers", type_=sa.Boolean),
)
_IS_ADMIN = sa.bindparam("is_admin", type_=sa.Boolean)
_MAY_READ_TEXT = _IS_ADMIN | _message.passed_check.is_not(False)
_MAY_READ_REASONING = _IS_ADMIN | _message.passed_check.is_(None)
_WANTS_REASONING = sa.bindparam("reasoning", type_=sa.Boolean)
_TEXT = sa.case((_WANTS_TEXT & _MAY_READ_TEXT, _message.text), else_="")
_REASONING = sa.case((_WANTS_REASONING & _MAY_READ_REASONING, _message.reasoning), else_="")
_MESSAGES = (
    sa.select(*_message["id", "position", "role"], _TEXT.label("text"))
    .add_columns(_REASONING.label("reasoning"))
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
    .where(_call.loop_id == sa.bindparam("loop"), _call.position >= sa.bindparam("first_call"))
    .where(~_call.is_answer, _message.hidden.is_not(True))
)
_bytes = sa.func.octet_length  # PostgreSQL knows it without reading the text.
_CALL_BYTES = (
    _ROW_BYTES
    + _bytes(sa.func.coalesce(sa.cast(_call.edited_arguments, sa.Text), _call.raw_arguments))
    + sa.func.least(sa.func.coalesce(_bytes(_message.text), 0), LONGEST_RESULT)
)
_MOST_ROWS = 200
# A turn's calls count as one, since a cursor stays at the first of them that is open.
_SIZES = (
    sa.union_all(
        _MESSAGES.with_only_columns(
            _message.position, _ROW_BYTES + _bytes(_TEXT) + _bytes(_REASONING)
        ),
        _CALLS.with_only_columns(sa.func.min(_call.position), sa.func.sum(_CALL_BYTES)).group_by(
            _call.message_id
        ),
    )
    .order_by("position")
    .limit(_MOST_ROWS + 1)
)
_MESSAGES_OF_PAGE = _MESSAGES.where(_message.position < sa.bindparam("end", type_=sa.BigInteger))
_CALLS_OF_PAGE = _CALLS.where(_call.position < sa.bindparam("end", type_=sa.BigInteger))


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
    asked_at: int = 0
    """`Progress.asked_at`, while the viewer is still being told of what came before it."""


@dataclass(slots=True)
class Progress:
    revision: int
    status: LoopStatus
    waiting_for: WaitingFor | None
    draft_id: int | None
    hid_in_revision: int = 0
    newly_hidden: Sequence[int] = ()
    """The messages that the viewer has had, and that are no longer in the history."""
    reports: Sequence[Any] = ()
    questions: Sequence[Any] = ()
    asked_at: int = 0
    """For a new viewer, the position of the last user message. What is before it is the past."""
    messages: Sequence[Any] = ()
    calls: Sequence[Any] = ()
    chunks: list[Chunk] = field(default_factory=list)
    has_more_history: bool = False
    has_more_text: bool = False

    @property
    def is_at_rest(self) -> bool:
        return is_at_rest(self.status, self.waiting_for)


def read(
    connection: sa.Connection, loop_id: int, cursor: Cursor, include: Collection[str], page: int
) -> Progress | None:
    """`None` if the loop is gone. The connection must not have begun its transaction."""
    connection.execution_options(isolation_level="REPEATABLE READ")  # One moment, in several reads.
    standing = connection.execute(_STANDING, {"loop": loop_id}).first()
    if standing is None:
        return None
    progress = Progress(*standing)
    if progress.revision != cursor.revision:
        _read_history(connection, progress, loop_id, cursor, include, page)
        if "questions" in include and not progress.draft_id and progress.status.is_live:
            progress.questions = calls.questions_in(connection, loop_id)
    if progress.hid_in_revision > cursor.revision:
        had_read = {"loop": loop_id, "revision": cursor.revision, "position": cursor.position}
        progress.newly_hidden = connection.scalars(_NEWLY_HIDDEN, had_read).all()
    if "progress" in include and not progress.draft_id and progress.status.is_live:
        progress.reports = live.latest_reports(connection, loop_id)
    if progress.draft_id and not progress.has_more_history:
        had = cursor if cursor.message_id == progress.draft_id else Cursor()
        offsets = {
            "content": had.content.length if "text" in include else None,
            "reasoning": had.reasoning.length if "reasoning" in include else None,
        }
        # Only the admin can ask for "revision".
        chunks = _ALL_CHUNKS if "revision" in include else _PUBLIC_CHUNKS
        span = page // 4  # In characters.
        rows = connection.execute(chunks, {"draft": progress.draft_id, "span": span, **offsets})
        progress.chunks = [Chunk(*row) for row in rows]
        progress.has_more_text = sum(len(chunk.text) for chunk in progress.chunks) >= span
    return progress


def _read_history(
    connection: sa.Connection,
    progress: Progress,
    loop_id: int,
    cursor: Cursor,
    include: Collection[str],
    page: int,
) -> None:
    progress.asked_at = cursor.asked_at
    if not cursor.position:
        progress.asked_at = connection.scalar(_LAST_ASKED, {"loop": loop_id}) or 0
    wanted = {
        "loop": loop_id,
        "start": cursor.position,
        "first_call": max(cursor.position, progress.asked_at) if "tools" in include else None,
        "is_admin": "revision" in include,
        "user": "user" in include,
        "answers": "text" in include or "answers" in include,
        "reasoning": "reasoning" in include,
    }
    room, end, taken = page, 0, 0
    for position, size in connection.execute(_SIZES, wanted):
        room -= size
        if taken == _MOST_ROWS or (room < 0 and (taken or page < LARGE_PAGE)):
            progress.has_more_history, end = True, position
            break
        end, taken = 2**62, taken + 1
    if taken:
        progress.messages = connection.execute(_MESSAGES_OF_PAGE, wanted | {"end": end}).all()
    if taken and "tools" in include:
        progress.calls = connection.execute(_CALLS_OF_PAGE, wanted | {"end": end}).all()
