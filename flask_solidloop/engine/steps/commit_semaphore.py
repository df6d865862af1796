"""Lets a process's threads commit a few at a time, in the order in which they came."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Event, Lock

from flask_solidloop.llm.pacing import pace

FULL_SHARE = 0.8
"""Of one core."""
WIDTH_WHEN_FULL = 2
"""One thread works while another waits for PostgreSQL. More only fight over the interpreter."""
STALL_SECONDS = 2.0
LONGEST_WAIT = 10.0


class CommitSemaphore:
    def __init__(self, width: int) -> None:
        self._width = width
        self._inside = 0
        self._waiting: deque[Event] = deque()
        self._moved_at = 0.0
        self._lock = Lock()

    @contextmanager
    def passing(self) -> Iterator[None]:
        """A line that stands still is walked past: those inside may wait for a caller's lock."""
        is_inside = self._wait()
        try:
            yield
        finally:
            if is_inside:
                with self._lock:
                    self._inside -= 1
                    self._admit()

    def _wait(self) -> bool:
        ticket, since = Event(), time.monotonic()
        with self._lock:
            self._waiting.append(ticket)
            self._admit()
        while not ticket.wait(STALL_SECONDS):
            now = time.monotonic()
            with self._lock:
                gives_up = now - self._moved_at >= STALL_SECONDS or now - since >= LONGEST_WAIT
                if gives_up and not ticket.is_set():
                    self._waiting.remove(ticket)
                    return False
        return True

    def _admit(self) -> None:
        width = min(self._width, WIDTH_WHEN_FULL) if pace.share() > FULL_SHARE else self._width
        while self._waiting and self._inside < width:
            self._inside += 1
            self._moved_at = time.monotonic()
            self._waiting.popleft().set()
