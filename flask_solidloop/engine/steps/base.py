"""What every step does: work with no lock held, then commit its outcome if its claim stands."""

import random
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cached_property, partial
from threading import Lock, current_thread
from typing import ClassVar, Generic, TypeVar, cast

import sqlalchemy as sa

from flask_solidloop.agent import AnyAgent
from flask_solidloop.engine.runtime import Runtime
from flask_solidloop.engine.runtime.logs import logger
from flask_solidloop.engine.state.change import Change, Claim, Claimant, Control
from flask_solidloop.engine.state.commit import LOCK_WAIT_SECONDS, commit_change, never_retry
from flask_solidloop.engine.state.held_controls import SentMessage, holding_controls
from flask_solidloop.engine.steps.commit_semaphore import CommitSemaphore
from flask_solidloop.engine.streaming.publisher import Publisher
from flask_solidloop.errors import SolidLoopError
from flask_solidloop.mcp.methods import FAILURES
from flask_solidloop.store import host_session
from flask_solidloop.store.queries.loops import LoopLocked
from flask_solidloop.store.queries.rows import LoopRow, WorkRow
from flask_solidloop.store.states import LoopStatus
from flask_solidloop.store.transactions import is_transient, terminate

Row = TypeVar("Row", bound=WorkRow)
Outcome = TypeVar("Outcome")


class EndStep(Exception):
    """Raised inside a step's work to end it early, with this outcome."""

    def __init__(self, outcome: object) -> None:
        self.outcome = outcome


class ClaimLost(Exception):
    """The step's row no longer holds its token: a control or the reaper has taken it away."""


class Step(ABC, Generic[Row, Outcome]):
    """One claimed turn, tool call or hook. A subclass finds its outcome, and applies it."""

    default_timeout: ClassVar[float] = 600
    """Seconds, until the step has read its own limit."""

    def __init__(
        self, runtime: Runtime, claim: Claim, publisher: Publisher, semaphore: CommitSemaphore
    ) -> None:
        self.runtime, self.publisher, self.semaphore = runtime, publisher, semaphore
        self.claim, self.loop, self.row = claim, claim.loop, cast(Row, claim.row)
        self.thread = current_thread()
        self.started = time.monotonic()
        self.deadline = self.started + self.default_timeout
        self.controls: list[Control] = []
        """What the step's own code has asked of its loop. It is applied in the commit."""
        self.error: BaseException | None = None
        """What its work raised."""
        self.cancelled = False
        """Nobody waits for its result any more."""
        self.preempted = False
        """Another thread commits an outcome in its place, after a timeout or at a shutdown."""
        self.has_waited_for_lock = False
        """The host kept its loop locked when it came to commit. Its thread gets replaced."""
        self._right_to_end = Lock()  # Taken for good by `run` or `preempt`, whichever comes first.
        self._failed_commits = self._retried_commits = 0
        self._connection: sa.Connection | None = None
        self.prepare()

    def prepare(self) -> None:
        """Set up what a subclass needs even if its work never starts."""

    @abstractmethod
    def work(self) -> Outcome:
        """Ask the model, call the tool or run the hook. No lock is held."""

    @abstractmethod
    def apply(self, change: Change, row: Row, outcome: Outcome) -> None:
        """Write the outcome to the locked row."""

    @abstractmethod
    def after_error(self, error: BaseException) -> Outcome:
        """The outcome when the work, or its commit, has raised."""

    @abstractmethod
    def after_timeout(self) -> Outcome: ...

    @abstractmethod
    def after_shutdown(self) -> Outcome: ...

    def after_lost_commit(self, outcome: Outcome, error: Exception) -> Outcome:
        """The outcome to commit next, now that a transient error has undone the host's writes."""
        return outcome

    def record(self, change: Change, loop: LoopRow, *, late: bool) -> None:
        """Write the wire log and the cost, which count even if the claim was lost (`late`)."""

    @property
    def has_charges(self) -> bool:
        """Whether it has spent money. Such a step has the next two methods too."""
        return False

    def is_recorded(self, change: Change) -> bool:
        """Whether the ledger shows that a commit with its `record` went through."""
        return False

    def record_without_loop(self, change: Change) -> None:
        """Write the cost, which counts even if the loop was deleted."""

    def holding_controls(self) -> AbstractContextManager[object]:
        return holding_controls(self.loop, self.controls)

    def run(self, claimant: Callable[[], Claimant | None]) -> Claim | None:
        """Work and commit. Returns the next step, if the commit claimed one for this thread."""
        with self.runtime.fresh_session(self._on_begin) as self.session:
            self.outcome = self._find_outcome()
            logger.debug("%s ends in %r", type(self).__name__, self.outcome)
            if self._right_to_end.acquire(blocking=False):
                with suppress(ClaimLost):
                    return self._commit(claimant)
            self.roll_back()
        # A commit whose answer was lost may have recorded it all. Only the ledger can tell.
        if self.has_charges or not self._retried_commits:
            self._record_late()
        return None

    def fence(self, change: Change, loop: LoopRow | None) -> tuple[LoopRow, Row]:
        """Return the locked loop and the step's row, or raise `ClaimLost`."""
        row = loop and change.row(self.row.job_kind, loop, self.row.id)
        if not loop or not row or row.claim != self.claim.token:
            raise ClaimLost
        return loop, cast(Row, row)

    def _find_outcome(self) -> Outcome:
        try:
            with self.holding_controls():
                return self.work()
        except ClaimLost:  # Any outcome will do, since the fence refuses it.
            return self.after_shutdown()
        except FAILURES as error:
            self.roll_back()
            if isinstance(error, EndStep):
                self.error = error.__cause__
                return cast(Outcome, error.outcome)
            self.error = error
            return self.after_error(error)

    def _commit(self, claimant: Callable[[], Claimant | None]) -> Claim | None:
        def edit(change: Change, locked: LoopRow | None) -> None:
            loop, row = self.fence(change, locked)
            change.claimant = None if self.has_waited_for_lock else claimant()
            change.runs_hooks = self._failed_commits < 2
            self.record(change, loop, late=False)
            self.apply(change, row, self.outcome)
            change.controls += self.controls
            change.to_advance.add(loop.id)

        return self.commit(edit, self._should_retry)

    def _should_retry(self, error: Exception) -> bool:
        """Choose the outcome to commit next. After three failed commits, leave it to the reaper."""
        if isinstance(error, ClaimLost):
            return False
        self._retried_commits += 1
        if is_transient(error):
            self.deadline = max(self.deadline, time.monotonic())  # So that its lease is renewed.
            self.outcome = self.after_lost_commit(self.outcome, error)
            return True
        self.roll_back()
        self.outcome = self.after_error(error)
        self._failed_commits += 1
        return self._failed_commits < 3

    def commit(
        self,
        edit: Callable[[Change, LoopRow | None], object],
        should_retry: Callable[[Exception], bool] = is_transient,
    ) -> Claim | None:
        """Call `commit_change`. While the loop is locked, hold no pooled connection or slot."""
        commit = partial(commit_change, self.runtime, self.loop.id, edit, should_retry=should_retry)
        while True:
            slot = self.semaphore.slot(self.runtime.db.session())
            try:
                with nullcontext() if self.preempted else slot:
                    return commit(
                        announce=self.publisher.announce,
                        lock_wait=0 if self.has_waited_for_lock else LOCK_WAIT_SECONDS,
                        on_blocked=self._note_lock_wait,
                    )
            except LoopLocked:
                self._note_lock_wait()
                time.sleep(random.uniform(0.1, 0.5))

    def _note_lock_wait(self) -> None:
        self.has_waited_for_lock = True

    def preempt(self) -> bool:
        """Take the right to end the step away from its thread, unless that is committing."""
        if not self._right_to_end.acquire(blocking=False):
            return False
        self.preempted = True
        self.cancel()
        return True

    def end_with(self, outcome: Outcome) -> None:
        """After `preempt`, end the step's own transaction, and commit this outcome in its place."""

        def edit(change: Change, locked: LoopRow | None) -> None:
            loop, row = self.fence(change, locked)
            self.apply(change, row, outcome)
            change.controls += self._sent_messages()
            change.to_advance.add(loop.id)

        if self._connection is not None and not self._connection.closed:
            terminate(self._connection)
        with self.runtime.fresh_session(), suppress(ClaimLost):
            self.commit(edit)

    def _record_late(self) -> None:
        def edit(change: Change, loop: LoopRow | None) -> None:
            if not loop:
                self.record_without_loop(change)
            elif not (self.has_charges and self.is_recorded(change)):
                self.record(change, loop, late=True)
                for sent in self._sent_messages() if loop.status is LoopStatus.STOPPED else ():
                    sent.withdraw(change)  # Otherwise it would reopen the stopped loop.
                change.controls += self._sent_messages()
                change.to_advance.add(loop.id)

        try:
            with self.runtime.fresh_session():
                self.commit(edit, is_transient if self.has_charges else never_retry)
        except sa.exc.SQLAlchemyError as error:
            logger.warning("A late step's wire log is lost: %s", error)

    @cached_property
    def agent(self) -> AnyAgent:
        return self.runtime.agent_of(self.loop)

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.started

    def cancel(self) -> None:
        """Tell the step that its claim is gone. A tool sees `ctx.cancelled`, and may run on."""
        self.cancelled = True

    def roll_back(self) -> None:
        """Drop what the step's code has left uncommitted, and its controls with that."""
        host_session.roll_back(self.session)
        self.controls[:] = self._sent_messages()

    def release(self) -> None:
        """Break the reference cycles that would keep a finished step's request in memory."""
        self.session.info.clear()

    def _sent_messages(self) -> list[SentMessage]:
        return [control for control in self.controls if isinstance(control, SentMessage)]

    def _on_begin(self, connection: sa.Connection) -> None:
        if self.preempted:
            connection.invalidate()  # Or a second statement would run in this transaction.
            raise SolidLoopError("This step has been ended, and may not use the database any more.")
        if connection.engine is self.runtime.engine:
            self._connection = connection
