"""Carries the text of turns in flight, and word of changes, from workers to viewers."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import islice

import sqlalchemy as sa

from flask_solidloop.store.models import live_text as table
from flask_solidloop.store.queries import messages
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
    """Removes the chunks of messages that have stopped streaming."""
    message = messages.table.c
    streaming = (message.id == table.c.message_id) & (message.status == MessageStatus.STREAMING)
    stale = sa.select(*table.primary_key).where(~sa.exists().where(streaming)).correlate(None)
    unlocked = stale.with_for_update(skip_locked=True)
    connection.execute(table.delete().where(sa.tuple_(*table.primary_key).in_(unlocked)))
