"""One transaction's work on one family of loops: the rows that it has locked, and what it owes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Any, TypeAlias
from uuid import UUID, uuid4

from flask_solidloop.engine.runtime import Job, JobKind, Runtime
from flask_solidloop.engine.runtime.history_cache import LoopHistory
from flask_solidloop.errors import ConfigurationError
from flask_solidloop.store.queries import callbacks, calls, loops, queue
from flask_solidloop.store.queries.callbacks import CallbackRow
from flask_solidloop.store.queries.calls import CallRow
from flask_solidloop.store.queries.loops import LoopRow
from flask_solidloop.store.queries.queue import Queue
from flask_solidloop.store.queries.rows import WorkRow
from flask_solidloop.store.states import LoopStatus

Control: TypeAlias = Callable[["Change"], object]

JOB_KINDS: dict[type[WorkRow], JobKind] = {
    LoopRow: JobKind.TURN,
    CallRow: JobKind.TOOL_CALL,
    CallbackRow: JobKind.HOOK,
}


@dataclass(frozen=True, slots=True)
class Claim:
    """The right to run one step, with the rows as they stood when it was granted."""

    token: UUID
    work: WorkRow
    lineage: list[LoopRow]
    """The root first, the step's own loop last."""
    memory: LoopHistory

    @property
    def loop(self) -> LoopRow:
        return self.lineage[-1]


class Change:
    """It works in the transaction of `db.session`. `commit.conclude` writes it."""

    now: datetime

    def __init__(self, runtime: Runtime, takes: frozenset[Queue] = frozenset()) -> None:
        self.runtime = runtime
        self.session = runtime.db.session()
        self.session.flush()
        self.connection = self.session.connection()
        if getattr(self.connection.connection.dbapi_connection, "autocommit", False):
            raise ConfigurationError(
                "Flask-SolidLoop needs transactions. Remove isolation_level='AUTOCOMMIT' from "
                "SQLALCHEMY_ENGINE_OPTIONS."
            )
        runtime.require_schema(self.connection)
        self.takes = takes
        """The queues from which this thread would run a step itself, in place of a job."""
        self.runs_hooks = True
        """Not in the last attempt to record a failure, which their writes may be the cause of."""
        self.claimed: Claim | None = None
        self.loops: dict[int, LoopRow] = {}
        self.touched: set[int] = set()
        """The loops whose next step has yet to be decided."""
        self.controls: list[Control] = []
        """What the step's own code asked for, to be applied after its result."""
        self.new_messages: list[tuple[LoopRow, int]] = []
        self.told_status: dict[int, LoopStatus] = {}
        self.saved: set[int] = set()
        """The loops that have changed, for their viewers."""
        self._open_calls: dict[int, list[CallRow]] = {}
        self._others: list[CallRow | CallbackRow] = []

    def lock(self, loop_id: int, *, skip_locked: bool = False) -> LoopRow | None:
        """Locks and reads a loop and its ancestors. `None` if it is gone, or was skipped."""
        if loop_id not in self.loops:
            self.adopt(loops.lock_lineage(self.connection, loop_id, skip_locked=skip_locked))
        loop = self.loops.get(loop_id)
        return loop if loop and self.loops.keys() >= set(loop.ancestors) else None

    def adopt(self, locked: loops.Locked) -> None:
        for loop, self.now in locked:
            self.loops.setdefault(loop.id, loop)
            self.told_status.setdefault(loop.id, loop.status)

    def lineage(self, loop: LoopRow) -> list[LoopRow]:
        return [*(self.loops[ancestor] for ancestor in loop.ancestors), loop]

    def children(self, loop: LoopRow) -> dict[int, LoopRow]:
        """Those that its open calls wait for, locked."""
        ids = [call.child_id for call in self.open_calls(loop) if call.child_id]
        if missing := [child for child in ids if child not in self.loops]:
            self.adopt(loops.lock_descendants(self.connection, missing))
        return {child: self.loops[child] for child in ids if child in self.loops}

    def open_calls(self, loop: LoopRow) -> list[CallRow]:
        if loop.id not in self._open_calls:
            found = calls.still_open(self.connection, loop.id) if loop.open_calls else []
            self._open_calls[loop.id] = found
            self._others += found
        return self._open_calls[loop.id]

    def recall(self, claim: Claim) -> None:
        """Spares the query for a loop's only open call, if nothing has changed since its claim."""
        loop, call = self.loops[claim.loop.id], claim.work
        is_same = loop.revision == claim.loop.revision and loop.open_calls == 1
        if is_same and isinstance(call, CallRow) and loop.id not in self._open_calls:
            self._open_calls[loop.id] = [replace(call)]
            self._others += self._open_calls[loop.id]

    def open_call(self, loop: LoopRow, call_id: int) -> CallRow | None:
        return next((call for call in self.open_calls(loop) if call.id == call_id), None)

    def callback(self, callback_id: int) -> CallbackRow | None:
        if row := callbacks.read(self.connection, callback_id):
            self.add(row)
        return row

    def forget(self, loop: LoopRow) -> None:
        """It has been deleted, with its descendants."""
        gone = {
            other.id for other in self.loops.values() if loop.id in (other.id, *other.ancestors)
        }
        self.loops = {key: other for key, other in self.loops.items() if key not in gone}
        self.new_messages = [entry for entry in self.new_messages if entry[0].id not in gone]
        self._others = [row for row in self._others if row.loop_id not in gone]
        self.touched -= gone
        self.saved |= gone
        if self.claimed and self.claimed.loop.id in gone:
            self.claimed = None

    def add(self, row: CallRow | CallbackRow) -> None:
        self._others.append(row)

    def read_clock(self) -> None:
        self.now = loops.clock(self.connection)

    def after(self, seconds: float) -> datetime:
        return self.now + timedelta(seconds=seconds)

    def ring(self, work: WorkRow, at: datetime | None) -> None:
        """Has one job come for this row at that time, or none."""
        if at is None:
            work.due_at = work.job_id = None
        elif work.due_at is None or work.due_at > max(at, self.now):
            work.due_at, work.job_id = max(at, self.now), uuid4()

    def claim(self, loop: LoopRow, work: WorkRow) -> None:
        work.claim, work.lease_until = uuid4(), self.after(self.runtime.settings.lease_seconds)
        memory = self.runtime.history_cache.copy_of(loop.id)
        self.claimed = Claim(work.claim, work, self.lineage(loop), memory)
        loop.unknown_since = None

    def save(self) -> None:
        changed = {row.loop_id for row in self._others if self._save(row, row.loop_id)}
        for loop in self.loops.values():
            if loop.id in changed or loop.changes():
                loop.revision += 1
                loop.updated_at = self.now
                self._save(loop, loop.id)
                self.saved.add(loop.id)

    def _save(self, row: WorkRow, loop_id: int) -> dict[str, Any]:
        replaced, changes = row.saved("job_id"), row.save(self.connection)
        if "job_id" in changes:
            if replaced:
                queue.remove(self.connection, replaced)
            if row.job_id and row.due_at:
                job = Job(row.job_id, JOB_KINDS[type(row)], loop_id, row.id)
                self.runtime.ring(self.connection, job, row.due_at)
        return changes
