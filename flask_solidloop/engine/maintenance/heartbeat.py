"""Shows that a worker is alive, renews its steps' leases, and notices when another has died."""

import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from threading import Event, Thread
from uuid import UUID

import sqlalchemy as sa

from flask_solidloop.engine.runtime.logs import logger
from flask_solidloop.engine.steps.executor import Executor
from flask_solidloop.store.queries import health, lanes, leases
from flask_solidloop.store.queries.leases import TablesLocked

LONGEST_TICK = 0.5
QUICK_TICK = 0.1
"""Seconds between two checks while one lane's jobs wait, or any worker is disconnected."""
RENEWALS_PER_LEASE = 5
COMMIT_LEASES = 4
DEATH_SECONDS = 1.5
"""How long a worker's advisory lock must stay free. A live one has connected again by then."""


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
        """`on_stuck` gets the thread of a step that is overdue, or waits for a locked loop."""
        self.worker_id = executor.worker_id
        self.has_registered, self.reap_now = Event(), Event()
        self._unlocked_since: dict[UUID, float] = {}
        self._executor, self._threads, self._on_stuck = executor, threads, on_stuck
        self._lease = executor.runtime.settings.lease_seconds
        self._renewed_at = self._failed_at = float("-inf")
        self._worker: dict[str, object] = {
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
        with self._executor.runtime.side_engine(direct=True) as engine:
            while not stopped.is_set():
                try:
                    with engine.connect() as connection:
                        self._run_on(connection, stopped)
                except Exception as error:
                    if self.is_healthy:
                        logger.warning("Leases cannot be renewed: %s", error.__cause__ or error)
                    self._failed_at = time.monotonic()
                    self._executor.has_heartbeat = False
                    engine.dispose()
                    self._end_overdue_steps()
                    stopped.wait(QUICK_TICK)

    def _run_on(self, connection: sa.Connection, stopped: Event) -> None:
        # Behind a pooler a lock would stay with a connection that others get, so the lease decides.
        has_lock = not health.is_behind_a_pooler(connection)
        server = leases.hold_lock(connection, self.worker_id) if has_lock else None
        self._worker["server_started_at"], self._renewed_at = server, float("-inf")
        while not stopped.is_set():
            self._end_overdue_steps()
            self._renew(connection)
            with suppress(TablesLocked):
                self._cancel_lost_steps(connection)
            self._notice_deaths(connection)
            tick = QUICK_TICK if self._unlocked_since else LONGEST_TICK
            self._watch_backlog(connection, stopped, min(tick, self._lease / RENEWALS_PER_LEASE))
        leases.remove_worker(connection, self.worker_id)

    def _watch_backlog(self, connection: sa.Connection, stopped: Event, seconds: float) -> None:
        """With one lane waiting, its threads go on from step to step until a rival is noticed."""
        until = time.monotonic() + seconds
        while not stopped.is_set() and (left := until - time.monotonic()) > 0:
            self._read_backlog(connection)
            stopped.wait(min(QUICK_TICK, left) if len(set(self._executor.backlog)) == 1 else left)

    def _end_overdue_steps(self) -> None:
        for step in list(self._executor.steps):
            if time.monotonic() > step.deadline and step.preempt():
                Thread(target=step.end_with, args=[step.after_timeout()], daemon=True).start()
                self._on_stuck(step.thread)
            elif step.has_waited_for_lock:
                self._on_stuck(step.thread)

    def _renew(self, connection: sa.Connection) -> None:
        now, steps = time.monotonic(), list(self._executor.steps)
        if now - self._renewed_at >= self._lease / RENEWALS_PER_LEASE:
            # The time beyond the deadline is for the commit. A step that hangs there is given up.
            cutoff = now - COMMIT_LEASES * self._lease
            held = [s.claim.token for s in steps if s.has_waited_for_lock or s.deadline > cutoff]
            leases.renew(connection, self._worker, held, self._lease)
            self._renewed_at = now
            self._executor.has_heartbeat = True
            self.has_registered.set()

    def _cancel_lost_steps(self, connection: sa.Connection) -> None:
        if active := [step for step in list(self._executor.steps) if not step.cancelled]:
            current = leases.current_claims(connection, [step.row for step in active])
            for step in active:
                if step.claim.token not in current:
                    step.cancel()

    def _read_backlog(self, connection: sa.Connection) -> None:
        executor = self._executor
        # Threads that are between two steps are not counted, and many may be so at once.
        may_be_full = executor.backlog or len(executor.steps) >= self._threads / 2
        served = executor.queues if may_be_full else ()
        executor.backlog = [lane for each in served for lane in lanes.first_two(connection, each)]

    def _notice_deaths(self, connection: sa.Connection) -> None:
        """The query also finds out, within a tick, that this worker's own connection is lost."""
        now, unlocked = time.monotonic(), leases.unlocked_workers(connection, self.worker_id)
        # After an outage that this worker saw too, the others may only be slow to come back.
        earlier = self._unlocked_since if self.is_healthy else {}
        self._unlocked_since = {each: earlier.get(each, now) for each in unlocked}
        for worker_id, since in self._unlocked_since.items():
            if now - since >= DEATH_SECONDS and leases.mark_dead(connection, worker_id):
                logger.warning("Worker %s has died.", worker_id)
                self.reap_now.set()
