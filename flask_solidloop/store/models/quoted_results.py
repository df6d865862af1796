"""Keeps a long tool result out of the wire log, which would store it twice more.

A marker names the position of the result's message, which is deleted only with its loop.
"""

import re
from collections.abc import Iterable, Sequence

import sqlalchemy as sa
from pydantic_core import to_json

from flask_solidloop.store.models.base import table_of
from flask_solidloop.store.models.message import Message

SHORTEST = 500

# JSON never holds a bare NUL, so no text can pass for a marker.
_MARKER = re.compile(rb"\0@([0-9]{1,18})\0")


def cut_from(body: bytes, results: Iterable[tuple[int, str]]) -> bytes:
    """`results` are the position and the stored text of each, in the body's order."""
    pieces, end = [], 0
    for position, text in results:
        if len(text) < SHORTEST:
            continue
        if (start := body.find(quoted := to_json(text), end)) < 0:
            break  # It was changed on its way. Searching on could take quadratic time.
        pieces += [body[end:start], b"\0@%d\0" % position]
        end = start + len(quoted)
    return b"".join([*pieces, body[end:]])


def put_back(
    connection: sa.Connection, loop_id: int | None, bodies: Sequence[bytes]
) -> list[bytes]:
    positions = [int(found) for body in bodies for found in _MARKER.findall(body)]
    if not positions or loop_id is None:
        return list(bodies)
    message = table_of(Message).c
    is_wanted = message.position == sa.any_(sa.literal(positions, sa.ARRAY(sa.BigInteger)))
    rows = sa.select(message.position, message.text).where(message.loop_id == loop_id, is_wanted)
    quoted = {position: to_json(text) for position, text in connection.execute(rows)}
    return [_MARKER.sub(lambda at: quoted.get(int(at[1]), at[0]), body) for body in bodies]
