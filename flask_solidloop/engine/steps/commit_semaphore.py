"""Lets a process's threads commit a few at a time, in the order in which they came."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Event, Lock

from sqlalchemy.orm import Session

from flask_solidloop.llm.pacing import pace
from flask_solidloop.store.host_session import connections_of

BUSY_SHARE = 0.8
"""Of one core."""
SLOTS_WHEN_BUSY = 2
"""One thread works while another waits for PostgreSQL. More only contend for the GIL."""
STALL_SECONDS = 2.0
LONGEST_WAIT = 10.0


class CommitSemaphore:
    """A fair semaphore that a thread passes without a slot when it has waited too long.

    Those that hold the slots may be waiting for loops that the host keeps locked.
    """

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._taken = 0
        self._waiting: deque[Event] = deque()
        self._granted_at = 0.0
        self._lock = Lock()

    @contextmanager
    def slot(self, session: Session | None = None) -> Iterator[None]:
        """Hold a slot inside the block. A `session` that has its connection already needs none."""
        has_slot = not (session and connections_of(session)) and self._acquire()
        try:
            yield
        finally:
            if has_slot:
                with self._lock:
                    self._taken -= 1
                    self._grant()

    def _acquire(self) -> bool:
        granted, since = Event(), time.monotonic()
        with self._lock:
            self._waiting.append(granted)
            self._grant()
        while not granted.wait(STALL_SECONDS):
            now = time.monotonic()
            with self._lock:
                gives_up = now - self._granted_at >= STALL_SECONDS or now - since >= LONGEST_WAIT
                if gives_up and not granted.is_set():
                    self._waiting.remove(granted)
                    return False
        return True

    def _grant(self) -> None:
        slots = min(self._slots, SLOTS_WHEN_BUSY) if pace.share() > BUSY_SHARE else self._slots
        while self._waiting and self._taken < slots:
            self._taken += 1
            self._granted_at = time.monotonic()
            self._waiting.popleft().set()
