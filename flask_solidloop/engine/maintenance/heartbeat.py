"""Looks after a process's steps: renews their leases, and ends those that are lost or overdue."""

import logging
import os
import socket
import time
from collections.abc import Callable
from threading import Event, Thread
from typing import Any
from uuid import uuid4

import sqlalchemy as sa

from flask_solidloop.engine.steps.base import Step
from flask_solidloop.engine.steps.shift import Shift
from flask_solidloop.store.queries import leases, queue

logger = logging.getLogger("flask_solidloop")

LONGEST_TICK = 0.5
RENEWALS_PER_LEASE = 5


class Heartbeat:
    """It has a connection of its own and locks no loop, so no caller can make it wait."""

    def __init__(
        self,
        shift: Shift,
        threads: int,
        on_stuck: Callable[[Thread], None],
        *,
        serves_queues: bool = True,
    ) -> None:
        self.id = uuid4()
        self.troubled_at = float("-inf")
        """When the database last failed it."""
        self._shift = shift
        self._threads = threads
        self._on_stuck = on_stuck
        self._lease = shift.runtime.settings.lease_seconds
        self._renewed_at = float("-inf")
        self._about = {
            "id": self.id,
            "hostname": socket.gethostname(),
            "pid": os.getpid(),
            "queues": sorted(queue.value for queue in shift.queues if serves_queues),
            "threads": threads,
        }

    def run(self, stopped: Event) -> None:
        engine = self._shift.runtime.side_engine()
        while True:
            try:
                self.tick(engine)
            except Exception as error:
                if time.monotonic() - self.troubled_at > self._lease:
                    logger.warning("Leases cannot be renewed: %s", error.__cause__ or error)
                self.troubled_at = time.monotonic()
            if stopped.wait(min(LONGEST_TICK, self._lease / RENEWALS_PER_LEASE)):
                break
        try:
            with engine.connect() as connection:
                leases.leave(connection, self.id)
        except sa.exc.SQLAlchemyError:
            logger.debug("This worker's row is left to expire.")
        engine.dispose()

    def tick(self, engine: sa.Engine) -> None:
        now, steps = time.monotonic(), list(self._shift.steps)
        for step in steps:
            if now > step.deadline and step.preempt():
                self._on_stuck(step.thread)
                Thread(target=step.end_with, args=[step.overrun], daemon=True).start()

        renewal_is_due = now - self._renewed_at >= self._lease / RENEWALS_PER_LEASE
        if not steps and not renewal_is_due:
            self._shift.crowded = False
            return
        with engine.connect() as connection:
            if renewal_is_due:
                # The lease beyond the deadline is for the commit. A step that hangs there loses it.
                held = [step.claim.token for step in steps if now < step.deadline + self._lease]
                leases.renew(connection, self._about, held, self._lease)
                self._renewed_at = now
            wanted = [step for step in steps if not step.cancelled]
            self._cancel_lost(connection, wanted)
            # Threads that are between two steps are not counted, hence the margin.
            is_full = len(wanted) >= 0.9 * self._threads
            self._shift.crowded = is_full and queue.has_backlog(connection, self._shift.queues)

    def _cancel_lost(self, connection: sa.Connection, steps: list[Step[Any]]) -> None:
        if steps:
            standing = leases.standing_claims(connection, [step.row for step in steps])
            for step in steps:
                if step.claim.token not in standing:
                    step.cancel()
