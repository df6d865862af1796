"""A request as its difference from an earlier one, so that a loop's wire log grows linearly."""

from functools import cache

import sqlalchemy as sa

from flask_solidloop.store.models import quoted_results

LINK_BYTES = 1024
"""Following one link of a chain takes about as long as reading this much."""


def difference(base: bytes, body: bytes) -> tuple[int, bytes, int]:
    """How many bytes the two share at the head, what `body` has next, and the same at the tail."""
    head = _shared(base, body, min(len(base), len(body)), at_tail=False)
    tail = _shared(base, body, min(len(base), len(body)) - head, at_tail=True)
    return head, body[head : len(body) - tail], tail


def is_too_heavy(weight: int, body: bytes) -> bool:
    """Whether to begin a new chain. So a read costs by the request's size, not the loop's age.

    A whole request is then at most a third of what its chain weighed, and growth stays linear.
    """
    return weight > 3 * len(body) + 100 * LINK_BYTES


def rebuild(connection: sa.Connection, events: sa.Table, event_id: int) -> tuple[bytes, int]:
    """The whole request of an event, and the weight of its chain. Empty if the event is gone."""
    rows = connection.execute(_chain_query(events), {"event": event_id}).all()
    loop_id, cut = rows[0].loop_id if rows else None, [row.request_change for row in rows]
    body, weight = bytearray(), 0
    for row, change in zip(rows, quoted_results.put_back(connection, loop_id, cut), strict=True):
        head, tail = row.kept_head, row.kept_tail
        body[head : len(body) - tail] = change
        weight += LINK_BYTES + len(change)
    return bytes(body), weight


@cache
def _chain_query(events: sa.Table) -> sa.Executable:
    links = sa.select(
        *events.c["id", "base_id", "kept_head", "request_change", "kept_tail", "loop_id"]
    )
    chain = links.where(events.c.id == sa.bindparam("event")).cte(recursive=True)
    # The LIMIT forbids a hash join, which on old statistics reads the table once for each link.
    base = links.where(events.c.id == chain.c.base_id).correlate(chain).limit(1).lateral()
    chain = chain.union_all(sa.select(base).select_from(chain.join(base, sa.true())))
    return sa.select(chain).order_by(chain.c.id)


def _shared(one: bytes, other: bytes, most: int, *, at_tail: bool) -> int:
    """Bisects, so that the bytes are compared in C, and each about once."""
    low, high, view = 0, most, memoryview(other)
    while low < high:
        middle = (low + high + 1) // 2
        if at_tail:
            same = one.endswith(view[len(other) - middle : len(other) - low], 0, len(one) - low)
        else:
            same = one.startswith(view[low:middle], low)
        low, high = (middle, high) if same else (low, middle - 1)
    return low
