"""A request as its difference from an earlier one, so that a loop's wire log grows linearly."""

import sqlalchemy as sa


def difference(base: bytes, body: bytes) -> tuple[int, bytes, int]:
    """How many bytes the two share at the head, what `body` has next, and the same at the tail."""
    head = _shared(base, body, min(len(base), len(body)), at_tail=False)
    tail = _shared(base, body, min(len(base), len(body)) - head, at_tail=True)
    return head, body[head : len(body) - tail], tail


def rebuild(connection: sa.Connection, events: sa.Table, event_id: int) -> bytes:
    """The whole request of an event. Empty if the event is gone."""
    links = sa.select(*events.c["id", "base_id", "kept_head", "request_change", "kept_tail"])
    chain = links.where(events.c.id == event_id).cte(recursive=True)
    chain = chain.union_all(links.where(events.c.id == chain.c.base_id))
    body = bytearray()
    for _, _, head, change, tail in connection.execute(sa.select(chain).order_by(chain.c.id)):
        body[head : len(body) - tail] = change
    return bytes(body)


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
