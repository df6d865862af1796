"""What each retention setting lets go of, and how a batch of it is locked and deleted.

Nothing here waits for a row of ours: what is in use is skipped, and goes next time.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from datetime import datetime
from typing import Any, ClassVar

import sqlalchemy as sa

from flask_solidloop.store.queries import callbacks, calls, events, inbound_sessions, loops

Ids = Sequence[int]

MAX_EVENTS_AT_ONCE = 1000

_event, _loop, _session = events.table.c, loops.table.c, inbound_sessions.table.c


def among(column: sa.ColumnElement[Any], ids: Ids) -> sa.ColumnElement[bool]:
    return column == sa.any_(sa.literal(list(ids), sa.ARRAY(sa.BigInteger)))


class Expired(ABC):
    """The rows of one table that are older than `cutoff`."""

    name: ClassVar[str]
    noun: ClassVar[str]
    age: ClassVar[sa.Column[Any]]
    """Indexed, so that a page costs the same however large the table is."""
    page_size: ClassVar[int]

    def __init__(self, cutoff: datetime) -> None:
        self.cutoff = cutoff
        self._table = self.age.table
        self._id = self._table.c.id

    def count(self, connection: sa.Connection) -> int:
        total = sa.select(sa.func.count()).select_from(self._table).where(self.may_go())
        return connection.execute(total).scalar_one()

    def page(self, connection: sa.Connection, after: Any) -> Sequence[Any]:
        """The age and the id of the oldest rows that follow that one."""
        rows = sa.select(self.age, self._id).where(self.may_go()).order_by(self.age, self._id)
        if after is not None:
            rows = rows.where(sa.tuple_(self.age, self._id) > tuple(after))
        return connection.execute(rows.limit(self.page_size)).all()

    def take(self, connection: sa.Connection, ids: Ids) -> Ids:
        """Locks these rows, and returns those that may still go."""
        rows = sa.select(self._id).where(among(self._id, ids), self.may_go())
        return connection.scalars(rows.with_for_update(skip_locked=True)).all()

    def delete(self, connection: sa.Connection, ids: Ids) -> None:
        connection.execute(self._table.delete().where(among(self._id, ids)))

    @abstractmethod
    def may_go(self) -> sa.ColumnElement[bool]: ...


class ExpiredEvents(Expired):
    name, noun, age, page_size = "events", "event", _event.created_at, 100

    def may_go(self) -> sa.ColumnElement[bool]:
        own, above = loops.table.alias(), loops.table.alias()
        lineage = sa.func.array_append(own.c.ancestors, own.c.id)
        # A scalar subquery is looked up row by row. An EXISTS might read every loop, for each page.
        frozen = sa.select(sa.func.bool_or(above.c.frozen)).where(
            own.c.id == _event.loop_id, above.c.id == sa.any_(lineage)
        )
        return (self.age < self.cutoff) & frozen.scalar_subquery().is_not(True)

    def take(self, connection: sa.Connection, ids: Ids) -> Ids:
        """With more events of the same loops, since each cut in a loop rewrites a request."""
        owners = sa.select(_event.loop_id).where(among(_event.id, ids))
        lock = sa.select(_loop.id).where(_loop.id.in_(owners))
        locked = connection.scalars(lock.with_for_update(key_share=True, skip_locked=True)).all()
        is_ours, expired = among(_event.loop_id, locked), sa.select(_event.id).where(self.may_go())
        page = expired.where(among(_event.id, ids), is_ours | _event.loop_id.is_(None))
        more = expired.where(is_ours).order_by(_event.loop_id, _event.id).limit(MAX_EVENTS_AT_ONCE)
        return super().take(connection, connection.scalars(sa.union(page, more)).all())

    def delete(self, connection: sa.Connection, ids: Ids) -> None:
        """A request that was stored as a difference from one of these is stored whole."""
        going = among(_event.id, ids)
        owners = connection.scalars(sa.select(_event.loop_id).where(going).distinct()).all()
        dependants = sa.select(_event.id).where(
            among(_event.loop_id, owners), among(_event.base_id, ids), ~going
        )
        for event_id in connection.scalars(dependants).all():
            events.store_whole(connection, event_id)
        last = loops.table.update().where(
            among(_loop.id, owners), among(_loop.last_request_id, ids)
        )
        connection.execute(last.values(last_request_id=None, revision=_loop.revision + 1))
        super().delete(connection, ids)


class ExpiredInboundSessions(Expired):
    """Their events go with them."""

    name, noun = "mcp_inbound_sessions", "inbound MCP session"
    age, page_size = _session.last_used_at, 20

    def may_go(self) -> sa.ColumnElement[bool]:
        return self.age < self.cutoff


class ExpiredLoops(Expired):
    """A family goes whole or not at all, by its root, whose lock guards every member."""

    name, noun, age, page_size = "loops", "loop", _loop.finished_at, 20

    def may_go(self) -> sa.ColumnElement[bool]:
        child, member = loops.table.alias(), loops.table.alias()
        root = sa.select(_loop.id).correlate(loops.table).cte(recursive=True, nesting=True)
        family = root.union_all(sa.select(child.c.id).where(child.c.parent_id == root.c.id))
        hook, call = callbacks.table.c, calls.table.c
        hooks_owed = sa.select(sa.func.count()).where(
            hook.loop_id == member.c.id, hook.job_id.is_not(None) | hook.claim.is_not(None)
        )
        tools_running = sa.select(sa.func.count()).where(
            call.loop_id == member.c.id, call.finished_at.is_(None), call.claim.is_not(None)
        )
        is_done = sa.and_(
            member.c.finished_at.is_not(None),
            member.c.finished_at < self.cutoff,
            ~member.c.frozen,
            member.c.message_due_at.is_(None),
            hooks_owed.scalar_subquery() == 0,
            tools_running.scalar_subquery() == 0,
        )
        ids = sa.func.array(sa.select(family.c.id).scalar_subquery())
        all_done = sa.select(sa.func.bool_and(is_done)).where(member.c.id == sa.any_(ids))
        return sa.and_(
            self.age < self.cutoff, _loop.parent_id.is_(None), all_done.scalar_subquery()
        )

    def take(self, connection: sa.Connection, ids: Ids) -> Ids:
        """Twice: the statement that takes a root's lock reads its family from before that."""
        return super().take(connection, super().take(connection, ids))
