"""Carries live text, calls' progress and word of changes from workers to viewers."""

from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass
from itertools import islice
from typing import Any
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from flask_solidloop.store.models import live_progress
from flask_solidloop.store.models import live_text as table
from flask_solidloop.store.queries import calls, messages
from flask_solidloop.store.states import MessageStatus

CHANNEL = "solidloop_live"
"""Its notifications hold only the ids of loops that have changed, with commas between."""

HELD = "held "
"""Comes before a chunk's kind when a middleware may yet reject its reply."""

_IDS_PER_NOTICE = 350  # A NOTIFY holds under 8,000 bytes.
_NOTIFY = sa.select(sa.func.pg_notify(CHANNEL, sa.bindparam("ids")))
# The lock keeps text from arriving behind the sweep of a delete that has yet to commit.
_APPEND = sa.text("""
    INSERT INTO solid_loop.live_text (message_id, kind, start, text)
    SELECT chunk.* FROM unnest(CAST(:ids AS bigint[]), CAST(:kinds AS text[]),
                               CAST(:starts AS integer[]), CAST(:texts AS text[])) AS chunk (id)
    JOIN solid_loop.messages USING (id) WHERE status = 'streaming'
    FOR KEY SHARE OF messages SKIP LOCKED
    ON CONFLICT DO NOTHING""")


@dataclass(frozen=True, slots=True)
class Chunk:
    message_id: int
    kind: str
    """`content` or `reasoning`, perhaps after `HELD`."""
    start: int
    """How many characters of this kind came before it."""
    text: str


@dataclass(frozen=True, slots=True)
class Report:
    """What a running call has told `ctx.progress`."""

    call_id: int
    claim: UUID
    lineage: list[int]
    message: str
    done: float | None
    total: float | None


_REPORT_HOLDS = sa.and_(
    calls.table.c.id == live_progress.c.call_id, calls.table.c.claim == live_progress.c.claim
)


def store_reports(connection: sa.Connection, reports: Collection[Report]) -> None:
    new = insert(live_progress)
    upsert = new.on_conflict_do_update(index_elements=["call_id"], set_=dict(new.excluded))
    connection.execute(upsert, [asdict(report) for report in reports])


def latest_reports(connection: sa.Connection, loop_id: int) -> Sequence[Any]:
    """The last report of each running call of this loop and of its descendants."""
    report = live_progress.c
    rows = sa.select(*report["call_id", "message", "done", "total"]).where(_REPORT_HOLDS)
    rows = rows.where(report.lineage.contains([loop_id])).order_by(report.call_id)
    return connection.execute(rows.limit(100)).all()


def append(connection: sa.Connection, chunks: Sequence[Chunk]) -> None:
    columns = {
        "ids": [chunk.message_id for chunk in chunks],
        "kinds": [chunk.kind for chunk in chunks],
        "starts": [chunk.start for chunk in chunks],
        "texts": [chunk.text for chunk in chunks],
    }
    connection.execute(_APPEND, columns)


def announce(connection: sa.Connection, loop_ids: Collection[int]) -> None:
    ids = map(str, loop_ids)
    while notice := ",".join(islice(ids, _IDS_PER_NOTICE)):
        connection.execute(_NOTIFY, {"ids": notice})


def written(connection: sa.Connection, message_id: int) -> dict[str, str]:
    """The text so far, by kind."""
    pieces: dict[str, list[str]] = {"content": [], "reasoning": []}
    chunks = sa.select(table.c.kind, table.c.text).filter_by(message_id=message_id)
    for kind, text in connection.execute(chunks.order_by(table.c.start)):
        pieces[kind.removeprefix(HELD)].append(text)
    return {kind: "".join(texts) for kind, texts in pieces.items()}


def sweep(connection: sa.Connection) -> None:
    """Remove the chunks of messages that have stopped streaming, and reports that are over."""
    message = messages.table.c
    streaming = (message.id == table.c.message_id) & (message.status == MessageStatus.STREAMING)
    for rows, is_current in (table, streaming), (live_progress, _REPORT_HOLDS):
        is_over = ~sa.exists().where(is_current).correlate(rows)
        stale = sa.select(*rows.primary_key).where(is_over).correlate(None)
        unlocked = stale.with_for_update(skip_locked=True)
        connection.execute(rows.delete().where(sa.tuple_(*rows.primary_key).in_(unlocked)))
