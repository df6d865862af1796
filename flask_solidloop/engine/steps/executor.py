"""Runs jobs: claims a step, runs it, and goes on with any step that its commit claims."""

import time
from collections.abc import Callable
from functools import partial
from threading import Lock, Thread, current_thread
from typing import Any
from uuid import uuid4

from sqlalchemy.pool import QueuePool

from flask_solidloop.engine.runtime import Runtime
from flask_solidloop.engine.runtime.logs import about_loop, quiet_once_deleted
from flask_solidloop.engine.state import suspects
from flask_solidloop.engine.state.change import Claim, Claimant
from flask_solidloop.engine.state.commit import LOCK_WAIT_SECONDS
from flask_solidloop.engine.steps.base import Step
from flask_solidloop.engine.steps.claim import claim_job
from flask_solidloop.engine.steps.commit_semaphore import CommitSemaphore
from flask_solidloop.engine.steps.hook_step import HookStep
from flask_solidloop.engine.steps.measurements import measure
from flask_solidloop.engine.steps.spans import traced
from flask_solidloop.engine.steps.tool.step import ToolStep
from flask_solidloop.engine.steps.turn.step import TurnStep
from flask_solidloop.engine.streaming.publisher import Publisher
from flask_solidloop.store.queries.lanes import Lane, rank_of
from flask_solidloop.store.queries.loops import LoopLocked
from flask_solidloop.store.queries.queue import Job, JobKind, Queue

TIME_SLICE_SECONDS = 3.0
"""How long a thread keeps to one loop while other jobs of its tenant wait for a thread."""
LAST_TRY_SECONDS = 60
"""How long a worker starts nothing beside the last try of a step suspected of killing workers."""
HAND_BACK_SECONDS = 4
"""With the default SHUTDOWN_SECONDS, that is within the 30 s that most platforms allow."""

_STEPS: dict[JobKind, type[Step[Any, Any]]] = {
    JobKind.TURN: TurnStep,
    JobKind.TOOL_CALL: ToolStep,
    JobKind.HOOK: HookStep,
}


class Executor:
    """Runs a process's jobs, and tracks its running steps for the heartbeat and for shutdown.

    It runs only one suspect at a time: see `state/suspects.py`.
    """

    def __init__(
        self, runtime: Runtime, queues: frozenset[Queue] = frozenset(Queue), threads: int = 16
    ) -> None:
        self.runtime, self.queues = runtime, queues
        self.worker_id = uuid4()
        self.publisher = Publisher(runtime)
        self.steps: set[Step[Any, Any]] = set()
        self.backlog: list[Lane] = []
        """While no thread is free, the first lanes in which jobs are waiting."""
        self.is_stopping = False
        self.has_heartbeat = True
        """False while leases cannot be renewed. Others may then take this worker for dead."""
        self._suspect_thread: Thread | None = None
        self._suspect: Step[Any, Any] | None = None
        self._lock = Lock()
        self._skip_lock_waits_until = 0.0
        pool = runtime.engine.pool
        # A connection beyond the pool's size is opened for each use, at the CPU cost of a turn.
        pooled = max(1, pool.size() - 1) if isinstance(pool, QueuePool) else 4
        self.semaphore = CommitSemaphore(min(pooled, max(3, threads // 6)))
        """Bounds the pooled connections that a worker uses for itself."""

    def perform(self, job: Job) -> None:
        since = time.monotonic()
        try:
            step = self.claim(job)
            while step:
                if not suspects.is_suspect(step.row):
                    self._free_suspect_slot()
                claimant = partial(self._claimant_after, step.loop.lane, since)
                step = self.step_for(self._run(step, claimant))
        finally:
            self._free_suspect_slot()

    def claim(self, job: Job) -> Step[Any, Any] | None:
        # One transaction may hold many loops. Waiting for each would take up every thread.
        lock_wait = LOCK_WAIT_SECONDS if time.monotonic() > self._skip_lock_waits_until else 0
        with about_loop(job.loop_id), self.semaphore.slot():
            try:
                announce = self.publisher.announce
                return self.step_for(
                    claim_job(self.runtime, job, self.claimant, announce, lock_wait)
                )
            except LoopLocked:
                if lock_wait:
                    self._skip_lock_waits_until = time.monotonic() + 4 * lock_wait
                return None

    def step_for(self, claim: Claim | None) -> Step[Any, Any] | None:
        if claim is None:
            return None
        return _STEPS[claim.row.job_kind](self.runtime, claim, self.publisher, self.semaphore)

    def hand_back(self) -> list[Thread]:
        """Start returning the running steps to the queue, each on one of the returned threads."""
        committers = [
            Thread(target=step.end_with, args=[step.after_shutdown()], daemon=True)
            for step in list(self.steps)
            if step.preempt()
        ]
        for thread in committers:
            thread.start()
        return committers

    @property
    def takes_work(self) -> bool:
        """Whether it may start a step. Beside a suspect's last try, a new one might kill it."""
        step, settings = self._suspect, self.runtime.settings
        if (
            step
            and suspects.tries_left(step.row, settings) <= 1
            and step.elapsed < LAST_TRY_SECONDS
        ):
            return False
        return self.has_heartbeat and not self.is_stopping

    def claimant(self) -> Claimant | None:
        """This thread's offer to run a step."""
        if not self.takes_work:
            return None
        return Claimant(self.worker_id, self.queues, self._take_suspect_slot)

    def _claimant_after(self, lane: Lane, since: float) -> Claimant | None:
        """None if another lane is waiting, or if this one is and the time slice is over."""
        rivals = {other for other in self.backlog if rank_of(other) <= rank_of(lane)}
        if time.monotonic() - since < TIME_SLICE_SECONDS:
            rivals.discard(lane)
        return None if rivals else self.claimant()

    def _run(self, step: Step[Any, Any], claimant: Callable[[], Claimant | None]) -> Claim | None:
        self.steps.add(step)
        if suspects.is_suspect(step.row):
            self._suspect = step
        try:
            is_deleted = partial(self.runtime.is_deleted, step.loop.id)
            with about_loop(step.loop.id), quiet_once_deleted(is_deleted), traced(step):
                return step.run(claimant)
        finally:
            self.steps.discard(step)
            measure(step)
            step.release()

    def _take_suspect_slot(self) -> bool:
        with self._lock:
            is_stuck = self._suspect and (
                self._suspect.preempted or self._suspect.has_waited_for_lock
            )
            if self._suspect_thread is None or is_stuck:
                self._suspect_thread, self._suspect = current_thread(), None
            return self._suspect_thread is current_thread()

    def _free_suspect_slot(self) -> None:
        with self._lock:
            if self._suspect_thread is current_thread():
                self._suspect_thread = self._suspect = None
