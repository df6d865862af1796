"""One process's time at work: the steps that it has in flight."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from threading import Thread
from typing import TYPE_CHECKING, Any

from sqlalchemy.orm import Session
from sqlalchemy.pool import QueuePool

from flask_solidloop.engine.runtime import Runtime
from flask_solidloop.engine.steps.commit_semaphore import CommitSemaphore
from flask_solidloop.engine.streaming.publisher import Publisher
from flask_solidloop.store.host_session import connections_of
from flask_solidloop.store.queries.queue import Queue

if TYPE_CHECKING:
    from flask_solidloop.engine.steps.base import Step

SLICE_SECONDS = 3.0
"""How long a thread keeps to one loop while others wait for a thread."""
HAND_BACK_SECONDS = 4
"""With the default SHUTDOWN_SECONDS, that is within the 30 s that most platforms allow."""


class Shift:
    def __init__(self, runtime: Runtime, queues: frozenset[Queue] = frozenset(Queue)) -> None:
        self.runtime = runtime
        self.queues = queues
        self.broadcast = Publisher(runtime)
        self.steps: set[Step[Any]] = set()
        self.crowded = False
        """Jobs are waiting, and no thread is free."""
        self.ending = False
        pool = runtime.engine.pool
        self._turnstile = CommitSemaphore(
            max(1, pool.size() - 1) if isinstance(pool, QueuePool) else 4
        )

    @contextmanager
    def keeping(self, step: Step[Any]) -> Iterator[None]:
        """Inside, the heartbeat renews the step's lease and watches its deadline."""
        self.steps.add(step)
        try:
            yield
        finally:
            self.steps.discard(step)

    def in_line(self, session: Session | None = None) -> AbstractContextManager[None]:
        """Holds commits to the connections that the pool keeps. One more costs a turn's CPU."""
        has_connection = session is not None and bool(connections_of(session))
        return nullcontext() if has_connection else self._turnstile.passing()

    def hand_back(self) -> dict[Thread, Thread]:
        """Gives up the steps in flight. For the thread of each, returns the one that commits it."""
        committers = {
            step.thread: Thread(target=step.end_with, args=[step.hand_back], daemon=True)
            for step in list(self.steps)
            if step.preempt()
        }
        for thread in committers.values():
            thread.start()
        return committers

    def takes(self, since: float) -> frozenset[Queue]:
        """The queues whose steps a thread, at one loop since then, may claim for itself."""
        gives_way = self.crowded and time.monotonic() - since > SLICE_SECONDS
        return frozenset() if self.ending or gives_way else self.queues
