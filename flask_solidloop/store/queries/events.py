"""Writes the wire log."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import sqlalchemy as sa

from flask_solidloop.content import Attachment, storable
from flask_solidloop.redaction import WireRecord
from flask_solidloop.store.models import Event, attachments, quoted_results, request_diff
from flask_solidloop.store.models.base import table_of
from flask_solidloop.store.queries.batch import Batch
from flask_solidloop.store.states import EventKind

table = table_of(Event)

_LONGEST_LABEL = 200


@dataclass(frozen=True, slots=True)
class StoredRequest:
    """What the next request of a loop is stored as a difference from."""

    event_id: int
    body: bytes = field(repr=False)
    weight: int
    """What it takes to rebuild it, in bytes."""


def log(
    batch: Batch,
    kind: EventKind,
    record: WireRecord,
    links: Mapping[str, int | str | None],
    *,
    label: str | None = None,
    base: StoredRequest | None = None,
    stored: Sequence[Attachment] = (),
    results: Sequence[tuple[int, str]] = (),
) -> StoredRequest:
    """`links` are further columns. `stored` attachments are left out of the bodies.

    So are the stored tool `results`, which a model is sent and a server has returned.
    """
    sent, returned = (results, ()) if kind is EventKind.MODEL else ((), results)
    response = attachments.cut_from(record.response, stored)
    body = attachments.cut_from(record.request, stored)
    if base and request_diff.is_too_heavy(base.weight, body):
        base = None
    head, change, tail = request_diff.difference(base.body, body) if base else (0, body, 0)
    weight = (base.weight if base else 0) + request_diff.LINK_BYTES + len(change)
    row = {
        "kind": kind,
        "label": label and storable(label[:_LONGEST_LABEL]),
        "method": record.method,
        "url": storable(record.url),
        "status_code": record.status_code,
        "duration": record.duration,
        "error": record.error and storable(record.error),
        "request_headers": record.request_headers,
        "response_headers": record.response_headers,
        "base_id": base.event_id if base else None,
        "kept_head": head,
        "kept_tail": tail,
        "request_change": quoted_results.cut_from(change, sent),
        "response_body": quoted_results.cut_from(response, returned),
    }
    return StoredRequest(batch.insert(table, {**row, **links}), body, weight)


def read_request(connection: sa.Connection, event_id: int) -> StoredRequest | None:
    body, weight = request_diff.rebuild(connection, table, event_id)
    return StoredRequest(event_id, body, weight) if body else None


def store_whole(connection: sa.Connection, event_id: int) -> None:
    """Frees its request from the earlier ones. Its loop must be locked."""
    body, _ = request_diff.rebuild(connection, table, event_id)
    whole = {"base_id": None, "kept_head": 0, "kept_tail": 0, "request_change": body}
    connection.execute(table.update().where(table.c.id == event_id).values(whole))
