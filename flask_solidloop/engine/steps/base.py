"""A claimed piece of work: done with no lock held, then written by one fenced commit."""

from __future__ import annotations

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from itertools import count
from threading import Lock, current_thread
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeAlias, TypeVar, cast

import sqlalchemy as sa

from flask_solidloop.engine.runtime import AnyAgent
from flask_solidloop.engine.state.change import Change, Claim, Control
from flask_solidloop.engine.state.commit import commit
from flask_solidloop.engine.state.held_controls import Sent, holding_controls
from flask_solidloop.errors import SolidLoopError
from flask_solidloop.mcp.methods import FAILURES
from flask_solidloop.store.host_session import connections_of
from flask_solidloop.store.queries.queue import Queue
from flask_solidloop.store.queries.rows import WorkRow
from flask_solidloop.store.states import LoopStatus
from flask_solidloop.store.transactions import is_waited_out, sever

if TYPE_CHECKING:
    from flask_solidloop.engine.steps.shift import Shift

logger = logging.getLogger("flask_solidloop")

Row = TypeVar("Row", bound=WorkRow)
Outcome: TypeAlias = Callable[[Change, Row], None]
"""What a step comes to. It is applied to the locked row, and only while the claim stands."""


class EndStep(Exception):
    """Ends a step early, with this outcome."""

    def __init__(self, outcome: Outcome[Any]) -> None:
        self.outcome = outcome


class Step(ABC, Generic[Row]):
    allowed_seconds: ClassVar[float] = 600
    """Until the step has read its own limit."""

    def __init__(self, shift: Shift, claim: Claim) -> None:
        self.shift, self.runtime = shift, shift.runtime
        self.claim, self.loop, self.row = claim, claim.loop, cast(Row, claim.work)
        self.thread = current_thread()
        self.started = time.monotonic()
        self.deadline = self.started + self.allowed_seconds
        self.controls: list[Control] = []
        self.cancelled = False
        """Nobody waits for its result any more."""
        self.error: BaseException | None = None
        """What its work raised."""
        self._ending = Lock()  # Taken for good by whichever comes first: `run`, or `preempt`.
        self._preempted = False
        self._connection: sa.Connection | None = None

    def run(self, takes: Callable[[], frozenset[Queue]]) -> Claim | None:
        """Returns the step that its commit claimed for this thread, if any."""
        with self.shift.keeping(self):
            with self.runtime.fresh_session(self._on_begin) as self.session:
                try:
                    with self.holding():
                        outcome = self.work()
                except FAILURES as error:
                    self.roll_back()
                    self.error = error.__cause__ if isinstance(error, EndStep) else error
                    outcome = error.outcome if isinstance(error, EndStep) else self.after(error)
                if self._ending.acquire(blocking=False):
                    with self.shift.in_line(self.session):
                        return self._commit(outcome, takes)
                self.roll_back()
            with self.runtime.fresh_session():
                self._leave_record()
        return None

    @abstractmethod
    def work(self) -> Outcome[Row]: ...

    @abstractmethod
    def after(self, error: BaseException) -> Outcome[Row]:
        """The outcome when the work, or its commit, has raised."""

    @abstractmethod
    def find(self, change: Change) -> Row | None:
        """Its row, read again now that the loop is locked."""

    @abstractmethod
    def overrun(self, change: Change, row: Row) -> None:
        """The outcome when the deadline has passed."""

    @abstractmethod
    def hand_back(self, change: Change, row: Row) -> None:
        """The outcome when the worker shuts down."""

    def holding(self) -> AbstractContextManager[object]:
        return holding_controls(self.loop, self.controls)

    def record(self, change: Change, *, late: bool) -> None:
        """Writes what happened on the wire and what it cost, whatever the outcome."""

    def after_rollback(self, outcome: Outcome[Row], error: Exception) -> Outcome[Row]:
        """The outcome to try again with, now that the step's own writes are lost."""
        return outcome

    @cached_property
    def agent(self) -> AnyAgent:
        return self.runtime.agents[self.loop.agent]._of(self.loop)

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.started

    def cancel(self) -> None:
        self.cancelled = True

    def release(self) -> None:
        """Cuts the cycles that would keep its request in memory until the collector runs."""
        self.session.info.clear()

    def roll_back(self) -> None:
        """Drops what the step's code has left uncommitted, its controls too."""
        try:
            self.session.rollback()
        except sa.exc.DBAPIError:  # The connection is gone, and the transaction with it.
            self.session.invalidate()
        self.controls[:] = self._sent()

    def preempt(self) -> bool:
        """Takes the right to end the step away from its thread, unless that is committing."""
        if not self._ending.acquire(blocking=False):
            return False
        self._preempted = True
        self.cancel()
        return True

    def end_with(self, outcome: Outcome[Row]) -> None:
        """Commits from another thread, after `preempt`."""
        if self._connection is not None and not self._connection.closed:
            sever(self._connection)
        for attempt in count():
            with self.runtime.fresh_session():
                try:
                    change = Change(self.runtime)
                    if row := self.fence(change):
                        outcome(change, row)
                        self._finish(change, self._sent())
                    return
                except Exception as error:
                    if not is_waited_out(error, attempt):
                        raise

    def fence(self, change: Change) -> Row | None:
        """Locks the loop. Returns the step's row only if it still holds this step's token."""
        row = self.find(change) if change.lock(self.loop.id) else None
        return row if row and row.claim == self.claim.token else None

    def _commit(self, outcome: Outcome[Row], takes: Callable[[], frozenset[Queue]]) -> Claim | None:
        faults = 0
        for attempt in count():
            try:
                has_host_code_run = bool(connections_of(self.session))
                change = Change(self.runtime, takes())
                if has_host_code_run:
                    self.runtime.restore_role(change.connection)
                change.runs_hooks = faults < 2
                if not (row := self.fence(change)):
                    self.roll_back()
                    if not attempt:  # An attempt whose answer was lost may have committed.
                        self._leave_record()
                    return None
                self.record(change, late=False)
                outcome(change, row)
                return self._finish(change, self.controls)
            except Exception as error:
                controls = list(self.controls)
                self.roll_back()
                if is_waited_out(error, attempt):
                    self.controls[:] = controls
                    outcome = self.after_rollback(outcome, error)
                elif (faults := faults + 1) <= 2:
                    outcome = self.after(error)
                else:
                    raise  # The lease runs out, and the reaper takes it from there.
        raise AssertionError

    def _finish(self, change: Change, controls: Sequence[Control]) -> Claim | None:
        change.touched.add(self.loop.id)
        change.controls += controls
        claim = commit(change)
        self.shift.broadcast.announce(change.saved)
        return claim

    def _leave_record(self) -> None:
        """The claim is gone, and the result with it. The wire log and the bill still count."""
        try:
            change = Change(self.runtime)
            if loop := change.lock(self.loop.id):
                self.record(change, late=True)
                for sent in self._sent() if loop.status is LoopStatus.STOPPED else ():
                    sent.take_back(change)  # Or work that was abandoned would undo the stop.
                self._finish(change, self._sent())
        except sa.exc.SQLAlchemyError as error:
            logger.warning("A late step's wire log is lost: %s", error)

    def _sent(self) -> list[Sent]:
        return [control for control in self.controls if isinstance(control, Sent)]

    def _on_begin(self, connection: sa.Connection) -> None:
        if self._preempted:
            raise SolidLoopError("This step has been ended, and may not use the database any more.")
        if connection.engine is self.runtime.engine:
            self._connection = connection
