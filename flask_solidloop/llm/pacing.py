"""Has a process that is short of CPU read its streams in batches.

Waking a thread for a token costs more than reading it, and hundreds that wake at once keep commits
waiting for the interpreter.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

UNPACED_STREAMS = 32
LOOK_SECONDS = 0.25
BUSY_SHARE = 0.5
"""Of one core. Above it the pause doubles with each look, and below it the pause shrinks."""
SHORTEST_PAUSE, LONGEST_PAUSE = 0.1, 1.0


class Pace:
    """Threads race for its fields, which costs at most one look too many."""

    def __init__(self) -> None:
        self.streams: set[object] = set()
        self._pause = self._share = self._looked_at = self._cpu_seconds = 0.0

    def share(self) -> float:
        """How much of one core the process has used lately."""
        self._look()
        return self._share

    def pause(self) -> float:
        """The seconds between two reads of one stream."""
        if len(self.streams) <= UNPACED_STREAMS:
            return 0.0
        self._look()
        return self._pause

    def _look(self) -> None:
        if (span := time.monotonic() - self._looked_at) > LOOK_SECONDS:
            before, self._cpu_seconds = self._cpu_seconds, time.process_time()
            self._looked_at += span
            self._share = (self._cpu_seconds - before) / span
            if self._share > BUSY_SHARE:
                self._pause = min(max(2 * self._pause, SHORTEST_PAUSE), LONGEST_PAUSE)
            else:
                self._pause *= 0.8

    @contextmanager
    def keeping(self, stream: Any, has_begun: Callable[[], object]) -> Iterator[None]:
        """`stream` is httpcore's. Its first token is never held back, since that one is timed."""
        read, emptied_at = stream.read, 0.0

        def read_in_turn(max_bytes: int, timeout: float | None = None) -> bytes:
            nonlocal emptied_at
            if has_begun() and (left := emptied_at + self.pause() - time.monotonic()) > 0:
                time.sleep(left)
            data: bytes = read(max_bytes, timeout)
            emptied_at = time.monotonic() if len(data) < max_bytes else 0.0
            return data

        self.streams.add(stream)
        stream.read = read_in_turn
        try:
            yield
        finally:
            self.streams.discard(stream)
            del stream.read


pace = Pace()
