"""Renews the leases of a process's running steps, and ends those that are lost or overdue."""

import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from threading import Event, Thread
from uuid import uuid4

import sqlalchemy as sa

from flask_solidloop.engine.runtime.logs import logger
from flask_solidloop.engine.steps.executor import Executor
from flask_solidloop.store.queries import leases, queue

LONGEST_TICK = 0.5
RENEWALS_PER_LEASE = 5


class Heartbeat:
    """It has a connection of its own and locks no loop, so no caller can make it wait."""

    def __init__(
        self,
        executor: Executor,
        threads: int,
        on_stuck: Callable[[Thread], None],
        *,
        serves_queues: bool = True,
    ) -> None:
        """`on_stuck` is called with the thread of a step that has passed its deadline."""
        self.worker_id = uuid4()
        self._executor, self._threads, self._on_stuck = executor, threads, on_stuck
        self._lease = executor.runtime.settings.lease_seconds
        self._renewed_at = self._failed_at = float("-inf")
        self._worker = {
            "id": self.worker_id,
            "hostname": socket.gethostname(),
            "pid": os.getpid(),
            "queues": sorted(queue.value for queue in executor.queues if serves_queues),
            "threads": threads,
        }

    @property
    def is_healthy(self) -> bool:
        """Whether a whole lease has passed since the database last failed it."""
        return time.monotonic() - self._failed_at > self._lease

    def run(self, stopped: Event) -> None:
        with self._executor.runtime.side_engine() as engine:
            while True:
                try:
                    self._tick(engine)
                except Exception as error:
                    if self.is_healthy:
                        logger.warning("Leases cannot be renewed: %s", error.__cause__ or error)
                    self._failed_at = time.monotonic()
                if stopped.wait(min(LONGEST_TICK, self._lease / RENEWALS_PER_LEASE)):
                    break
            with suppress(sa.exc.SQLAlchemyError), engine.connect() as connection:
                leases.remove_worker(connection, self.worker_id)  # Otherwise its row expires.

    def _tick(self, engine: sa.Engine) -> None:
        executor, now = self._executor, time.monotonic()
        steps = list(executor.steps)
        for step in steps:
            if now > step.deadline and step.preempt():
                self._on_stuck(step.thread)
                Thread(target=step.end_with, args=[step.after_timeout()], daemon=True).start()

        renewal_is_due = now - self._renewed_at >= self._lease / RENEWALS_PER_LEASE
        if not steps and not renewal_is_due:
            executor.has_backlog = False
            return
        with engine.connect() as connection:
            if renewal_is_due:
                # The lease beyond the deadline is for the commit. A step that hangs there loses it.
                held = [step.claim.token for step in steps if now < step.deadline + self._lease]
                leases.renew(connection, self._worker, held, self._lease)
                self._renewed_at = now
            if active := [step for step in steps if not step.cancelled]:
                current = leases.current_claims(connection, [step.row for step in active])
                for step in active:
                    if step.claim.token not in current:
                        step.cancel()
            # Threads that are between two steps are not counted, hence the margin.
            is_full = len(active) >= 0.9 * self._threads
            executor.has_backlog = is_full and queue.has_backlog(connection, executor.queues)
