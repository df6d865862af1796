"""Keeps each image and document of a loop once, however many messages and requests hold it."""

import base64
import re
from collections.abc import Iterable
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from flask_solidloop.content import (
    Attachment,
    Content,
    Document,
    Image,
    Part,
    attachments_of,
    digest_of,
    storable,
    stored_document,
)
from flask_solidloop.store.models.base import metadata

table = sa.Table(
    "attachments",
    metadata,
    sa.Column(
        "loop_id", sa.BigInteger, sa.ForeignKey("loops.id", ondelete="CASCADE"), primary_key=True
    ),
    sa.Column("digest", sa.Text, primary_key=True),
    sa.Column("data", sa.LargeBinary, nullable=False),
)

# JSON never holds a bare NUL, so no text can pass for a marker.
_MARKER = re.compile(rb"\0([0-9a-f]{64})\0")
# The start of a JSON string in Base64, or of the Base64 in a data URL: 100 bytes or more.
_BASE64_START = re.compile(rb'[",][A-Za-z0-9+/]{134}')


def save(connection: sa.Connection, loop_id: int, content: Content) -> list[Any] | None:
    """Stores the bytes, and returns the `parts` of a message: `None` for plain text."""
    if isinstance(content, str):
        return None
    files = {digest_of(part): part.data for part in attachments_of(content)}
    if rows := [{"loop_id": loop_id, "digest": key, "data": data} for key, data in files.items()]:
        connection.execute(insert(table).on_conflict_do_nothing(), rows)
    return [_describe(part) for part in content]


def load(connection: sa.Connection, loop_id: int, parts: list[Any]) -> list[Part]:
    files = _read(connection, loop_id, digests_in(parts))

    def restore(part: Any) -> Part:
        if isinstance(part, str):
            return part
        data = files.get(part["digest"])
        if data is None:
            raise sa.exc.NoResultFound(f"Loop {loop_id} was deleted, and its files with it.")
        if part["type"] == "image":
            return Image(data, part["media_type"])
        return stored_document(data, part["media_type"], part["name"])

    return [restore(part) for part in parts]


def digests_in(parts: Iterable[Any]) -> list[str]:
    return [part["digest"] for part in parts if not isinstance(part, str)]


def sizes(connection: sa.Connection, loop_id: int, digests: Iterable[str]) -> dict[str, int]:
    """The bytes of each file, by its digest. PostgreSQL knows them without reading the files."""
    lengths = sa.select(table.c.digest, sa.func.octet_length(table.c.data))
    return {row[0]: row[1] for row in connection.execute(lengths.where(among(loop_id, digests)))}


def among(loop_id: int, digests: Iterable[str]) -> sa.ColumnElement[bool]:
    """The digests go as one array, since a statement takes only 65,535 parameters."""
    wanted = sa.literal(list(set(digests)), sa.ARRAY(sa.Text))
    return (table.c.loop_id == loop_id) & (table.c.digest == sa.any_(wanted))


def cut_from(body: bytes, stored: Iterable[Attachment]) -> bytes:
    """Puts a marker where a wire body holds one of these, which must be stored with its loop."""
    known = {attachment.base64: attachment for attachment in stored}
    pieces, kept_from, end = [], 0, 0
    while known and (found := _BASE64_START.search(body, end)):
        start, end = found.start() + 1, body.find(b'"', found.end())
        if end < 0:
            break
        if attachment := known.get(str(memoryview(body)[start:end], "latin-1")):
            pieces += [body[kept_from:start], f"\0{digest_of(attachment)}\0".encode()]
            kept_from = end
    return b"".join([*pieces, body[kept_from:]])


def put_back(connection: sa.Connection, loop_id: int, body: bytes) -> bytes:
    files = _read(connection, loop_id, [digest.decode() for digest in _MARKER.findall(body)])
    return _MARKER.sub(lambda at: base64.b64encode(files.get(at[1].decode(), b"")) or at[0], body)


def _describe(part: Part) -> Any:
    if isinstance(part, str):
        return storable(part)
    described = {"digest": digest_of(part), "media_type": part.media_type}
    if isinstance(part, Document):
        return {"type": "document", **described, "name": part.name and storable(part.name)}
    return {"type": "image", **described}


def _read(connection: sa.Connection, loop_id: int, digests: list[str]) -> dict[str, bytes]:
    if not digests:
        return {}
    files = sa.select(table.c.digest, table.c.data).where(among(loop_id, digests))
    return {row.digest: row.data for row in connection.execute(files)}
