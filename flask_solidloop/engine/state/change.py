"""The rows that one transaction has locked in a family of loops, and what is to be written."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial
from operator import attrgetter
from typing import Any, TypeAlias
from uuid import UUID, uuid4

import sqlalchemy as sa

from flask_solidloop.engine.runtime import Runtime
from flask_solidloop.engine.runtime.history_cache import LoopHistory
from flask_solidloop.engine.state import suspects
from flask_solidloop.errors import ConfigurationError
from flask_solidloop.store.queries import callbacks, calls, leases, loops, queue
from flask_solidloop.store.queries.batch import Batch
from flask_solidloop.store.queries.queue import Job, JobKind, Placement, Queue
from flask_solidloop.store.queries.rows import CallbackRow, CallRow, LoopRow, WorkRow
from flask_solidloop.store.states import LoopStatus

Control: TypeAlias = Callable[["Change"], object]
"""A call of the host's, such as `loop.stop()`, that waits to be applied."""


@dataclass(frozen=True, slots=True)
class Claim:
    """The right to run one step, with the rows as they were when it was granted."""

    token: UUID
    row: WorkRow
    """The loop for a turn, the call for a tool call, or the callback for a hook."""
    lineage: list[LoopRow]
    """The root first, the step's own loop last."""
    history: LoopHistory
    woken_from: str | None
    """The waitlist that the step has just left."""

    @property
    def loop(self) -> LoopRow:
        return self.lineage[-1]


@dataclass(frozen=True, slots=True)
class Claimant:
    """A worker's thread that offers to run the next step itself, which saves a job."""

    worker_id: UUID
    queues: frozenset[Queue]
    take_suspect_slot: Callable[[], bool]
    """Returns false if another thread of that worker is running a suspect: see `suspects.py`."""


class Change:
    """A unit of work in the transaction of `db.session`. `commit.py` makes one, and writes it."""

    now: datetime
    """The database's time when the last lock was granted."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.session = runtime.db.session()
        self.session.flush()
        self._connection = self.session.connection()
        if getattr(self._connection.connection.dbapi_connection, "autocommit", False):
            raise ConfigurationError(
                "Flask-SolidLoop needs transactions. Remove isolation_level='AUTOCOMMIT' from "
                "SQLALCHEMY_ENGINE_OPTIONS."
            )
        runtime.require_schema(self._connection)
        self.writes = Batch(self._connection)
        self.loops: dict[int, LoopRow] = {}
        self._rows: dict[int, list[CallRow | CallbackRow]] = defaultdict(list)
        """By loop: the calls and callbacks that have been read or added."""

        self.to_advance: set[int] = set()
        """The loops whose next step has yet to be decided."""
        self.controls: list[Control] = []
        self.new_messages: list[tuple[LoopRow, int]] = []
        """The messages that `on_message` has yet to be called for."""
        self.reported_status: dict[int, LoopStatus] = {}
        """By loop: the status that `on_status` last saw."""
        self.runs_hooks = True
        """False in a last attempt to commit, since a hook's writes may be why it fails."""

        self.claimant: Claimant | None = None
        self.claim: Claim | None = None
        self.changed_loop_ids: set[int] = set()

    @property
    def connection(self) -> sa.Connection:
        """The transaction's connection, with `writes` sent, so that a query sees them."""
        return self.writes.connection

    def lock(self, loop_id: int, *, timeout: float | None = None) -> LoopRow | None:
        """Lock and read a loop and its ancestors. `None` if it is deleted.

        Raises `LoopLocked` if another transaction keeps it locked for `timeout` seconds.
        """
        if loop_id not in self.loops:
            self.add_loops(
                loops.lock_lineage(self._connection, loop_id)
                if timeout is None
                else loops.lock_lineage_within(self._connection, loop_id, timeout)
            )
        loop = self.loops.get(loop_id)
        return loop if loop and self.loops.keys() >= set(loop.ancestors) else None

    def add_loops(self, locked: loops.Locked) -> None:
        for loop, self.now in locked:
            self.loops.setdefault(loop.id, loop)
            self.reported_status.setdefault(loop.id, loop.status)

    def lineage(self, loop: LoopRow) -> list[LoopRow]:
        """The loop's ancestors from the root down, and then the loop."""
        return [*(self.loops[ancestor] for ancestor in loop.ancestors), loop]

    def children(self, loop: LoopRow) -> dict[int, LoopRow]:
        """Lock and return the child loops that its open calls wait for."""
        ids = [call.child_id for call in self.calls_to_advance(loop) if call.child_id]
        if missing := [child for child in ids if child not in self.loops]:
            self.add_loops(loops.lock_descendants(self._connection, missing))
        return {child: self.loops[child] for child in ids if child in self.loops}

    def row(self, kind: JobKind, loop: LoopRow, row_id: int) -> WorkRow | None:
        """Read the row that a job or a claim of this kind is for. `None` if it is deleted."""
        if kind is JobKind.TURN:
            return loop
        read = calls.read if kind is JobKind.TOOL_CALL else callbacks.read
        for known in self._rows[loop.id]:
            if known.id == row_id and known.job_kind is kind:
                return known
        if row := read(self._connection, row_id):
            self.add(row)
        return row

    def open_calls(self, loop: LoopRow) -> list[CallRow]:
        """All the loop's calls that have no result yet, in order."""
        return self._open_calls(loop, calls.all_open)

    def calls_to_advance(self, loop: LoopRow) -> list[CallRow]:
        """Enough of `open_calls` to decide what runs next: see `calls.representatives`."""
        read = partial(calls.representatives, now=self.now, is_live=loop.status.is_live)
        return self._open_calls(loop, read)

    def _open_calls(self, loop: LoopRow, read: Callable[..., list[CallRow]]) -> list[CallRow]:
        known = [row for row in self._rows[loop.id] if isinstance(row, CallRow)]
        found = [call for call in known if call.status.is_open]
        if len(found) < loop.open_calls:
            others = read(self._connection, loop.id, [call.id for call in known if call.id])
            self._rows[loop.id] += others
            found += others
        return sorted(found, key=attrgetter("position"))

    def add(self, row: CallRow | CallbackRow) -> None:
        """Have `save` write this row."""
        self._rows[row.loop_id].append(row)

    def forget(self, deleted: LoopRow) -> None:
        """Drop a loop that has been deleted, and its descendants, from what is to be done."""
        gone = {key for key, loop in self.loops.items() if deleted.id in (key, *loop.ancestors)}
        self.loops = {key: loop for key, loop in self.loops.items() if key not in gone}
        self.new_messages = [entry for entry in self.new_messages if entry[0].id not in gone]
        self.to_advance -= gone
        self.changed_loop_ids |= gone
        if self.claim and self.claim.loop.id in gone:
            self.claim = None

    def read_clock(self) -> None:
        self.now = loops.clock(self._connection)

    def after(self, seconds: float) -> datetime:
        return self.now + timedelta(seconds=seconds)

    def schedule(self, row: WorkRow, at: datetime | None) -> None:
        """Schedule this row's job for `at`, replacing a later one. `None` cancels it."""
        if at is None:
            row.due_at = row.job_id = row.waits_on = None
        elif row.due_at is None or row.due_at > max(at, self.now):
            row.due_at, row.job_id, row.waits_on = max(at, self.now), uuid4(), None

    def add_to_waitlist(self, row: WorkRow, waitlist: str, seconds: float) -> None:
        """Park this row's job until it is woken, or for so many seconds."""
        row.due_at, row.job_id, row.waits_on = self.after(seconds), uuid4(), waitlist

    def claim_or_schedule(self, loop: LoopRow, row: WorkRow) -> bool:
        """Give the claimant the step of `row` and return true, or else give that step a job.

        A thread claims one step, so the other calls of a turn spread over other threads.
        """
        claimant = self.claimant
        is_free = not self.claim and row.job_id is None and loop.agent in self.runtime.agents
        if not (claimant and is_free and row.job_kind.queue in claimant.queues):
            self.schedule(row, row.due_at if suspects.is_suspect(row) and row.due_at else self.now)
        elif suspects.is_suspect(row) and not claimant.take_suspect_slot():
            self.schedule(row, self.after(suspects.delay_behind_another()))
        else:
            row.claim = token = leases.new_token(claimant.worker_id)
            row.lease_until = self.after(self.runtime.settings.lease_seconds)
            history = self.runtime.history_cache.copy_of(loop.id)
            self.claim = Claim(token, row, self.lineage(loop), history, row.stored["waits_on"])
            loop.unknown_since = None
        return row.claim is not None

    def save(self) -> None:
        """Send the changed rows, their jobs and all other `writes` in one round trip."""
        written: list[tuple[WorkRow, dict[str, Any]]] = []
        for loop in self.loops.values():
            changed = [(row, changes) for row in self._rows[loop.id] if (changes := row.changes())]
            if changed or loop.changes():
                loop.revision += 1
                loop.updated_at = self.now
                self.changed_loop_ids.add(loop.id)
                for row, changes in [*changed, (loop, loop.changes())]:
                    self._write(row, changes, loop)
                    written.append((row, changes))
        self.writes.send()
        for each, changes in written:
            each.mark_stored(changes)

    def _write(self, row: WorkRow, changes: dict[str, Any], loop: LoopRow) -> None:
        row.write(self.writes, changes)
        if "job_id" in changes:
            if replaced := row.stored["job_id"]:
                queue.remove(self.writes, replaced)
            if row.job_id and row.due_at:
                job = Job(row.job_id, row.job_kind, loop.id, row.id)
                placement = Placement(row.due_at, loop.lane, row.due_at <= self.now, row.waits_on)
                self.runtime.enqueue(self.writes, job, placement)
