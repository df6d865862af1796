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
_SHORTEST_CUT = 100


def save(connection: sa.Connection, loop_id: int, content: Content) -> list[Any] | None:
    """Stores the bytes, and returns the `parts` of a message: `None` for plain text."""
    if isinstance(content, str):
        return None
    for part in attachments_of(content):
        row = {"loop_id": loop_id, "digest": digest_of(part), "data": part.data}
        connection.execute(insert(table).on_conflict_do_nothing(), row)
    return [_describe(part) for part in content]


def load(connection: sa.Connection, loop_id: int, parts: list[Any]) -> list[Part]:
    def restore(part: Any) -> Part:
        if isinstance(part, str):
            return part
        data = _read(connection, loop_id, part["digest"])
        if part["type"] == "image":
            return Image(data, part["media_type"])
        return stored_document(data, part["media_type"], part["name"])

    return [restore(part) for part in parts]


def cut_from(body: bytes, stored: Iterable[Attachment]) -> bytes:
    """Puts a marker where a wire body holds one of these, which must be stored with its loop."""
    for attachment in stored:
        if len(attachment.data) >= _SHORTEST_CUT:
            body = body.replace(attachment.base64.encode(), f"\0{digest_of(attachment)}\0".encode())
    return body


def put_back(connection: sa.Connection, loop_id: int, body: bytes) -> bytes:
    def restore(marker: re.Match[bytes]) -> bytes:
        return base64.b64encode(_read(connection, loop_id, marker[1].decode())) or marker[0]

    return _MARKER.sub(restore, body)


def _describe(part: Part) -> Any:
    if isinstance(part, str):
        return storable(part)
    described = {"digest": digest_of(part), "media_type": part.media_type}
    if isinstance(part, Document):
        return {"type": "document", **described, "name": part.name and storable(part.name)}
    return {"type": "image", **described}


def _read(connection: sa.Connection, loop_id: int, digest: str) -> bytes:
    stored = sa.select(table.c.data).where(table.c.loop_id == loop_id, table.c.digest == digest)
    return connection.scalar(stored) or b""
