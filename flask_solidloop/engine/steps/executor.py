"""Runs jobs: claims a step, runs it, and goes on with any step that its commit claims."""

import time
from functools import partial
from threading import Thread
from typing import Any

from sqlalchemy.pool import QueuePool

from flask_solidloop.engine.runtime import Runtime
from flask_solidloop.engine.runtime.logs import about_loop
from flask_solidloop.engine.state.change import Claim
from flask_solidloop.engine.steps.base import Step
from flask_solidloop.engine.steps.claim import claim_job
from flask_solidloop.engine.steps.commit_semaphore import CommitSemaphore
from flask_solidloop.engine.steps.hook_step import HookStep
from flask_solidloop.engine.steps.spans import traced
from flask_solidloop.engine.steps.tool.step import ToolStep
from flask_solidloop.engine.steps.turn.step import TurnStep
from flask_solidloop.engine.streaming.publisher import Publisher
from flask_solidloop.store.queries.queue import Job, JobKind, Queue

TIME_SLICE_SECONDS = 3.0
"""How long a thread keeps to one loop while other jobs wait for a thread."""
HAND_BACK_SECONDS = 4
"""With the default SHUTDOWN_SECONDS, that is within the 30 s that most platforms allow."""

_STEPS: dict[JobKind, type[Step[Any, Any]]] = {
    JobKind.TURN: TurnStep,
    JobKind.TOOL_CALL: ToolStep,
    JobKind.HOOK: HookStep,
}


class Executor:
    """Runs a process's jobs, and tracks its running steps for the heartbeat and for shutdown."""

    def __init__(self, runtime: Runtime, queues: frozenset[Queue] = frozenset(Queue)) -> None:
        self.runtime, self.queues = runtime, queues
        self.publisher = Publisher(runtime)
        self.steps: set[Step[Any, Any]] = set()
        self.has_backlog = False
        """Jobs are waiting, and no thread is free."""
        self.is_stopping = False
        pool = runtime.engine.pool
        # A connection beyond the pool's size is opened for each use, at the CPU cost of a turn.
        pooled = max(1, pool.size() - 1) if isinstance(pool, QueuePool) else 4
        self._semaphore = CommitSemaphore(pooled)

    def perform(self, job: Job) -> None:
        claimable_queues = partial(self._claimable_queues, since=time.monotonic())
        step = self.claim(job)
        while step:
            self.steps.add(step)
            try:
                with about_loop(step.loop.id), traced(step):
                    claim = step.run(claimable_queues)
            finally:
                self.steps.discard(step)
            step.release()
            step = self.step_for(claim)

    def claim(self, job: Job) -> Step[Any, Any] | None:
        with about_loop(job.loop_id), self._semaphore.slot():
            claim = claim_job(self.runtime, job, self._claimable_queues, self.publisher.announce)
        return self.step_for(claim)

    def step_for(self, claim: Claim | None) -> Step[Any, Any] | None:
        if claim is None:
            return None
        return _STEPS[claim.row.job_kind](self.runtime, claim, self.publisher, self._semaphore)

    def hand_back(self) -> dict[Thread, Thread]:
        """Return the running steps to the queue. Maps each one's thread to one that does that."""
        committers = {
            step.thread: Thread(target=step.end_with, args=[step.after_shutdown()], daemon=True)
            for step in list(self.steps)
            if step.preempt()
        }
        for thread in committers.values():
            thread.start()
        return committers

    def _claimable_queues(self, since: float = float("inf")) -> frozenset[Queue]:
        """The queues whose steps a thread may claim, after working on one loop `since` then."""
        gives_way = self.has_backlog and time.monotonic() - since > TIME_SLICE_SECONDS
        return frozenset() if self.is_stopping or gives_way else self.queues
