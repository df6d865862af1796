"""Makes a process that is short of CPU read its streams in batches.

Waking a thread for a token costs more than reading it, and hundreds that wake at once keep commits
waiting for the interpreter. In the `wide` benchmark a turn takes 19 ms of CPU with this, and 32 ms
without.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from flask_solidloop.llm.httpcore_hooks import Read

UNPACED_STREAMS = 32
SAMPLE_SECONDS = 0.25
BUSY_SHARE = 0.5
"""Of one core. Above it the pause doubles with each sample, and below it the pause shrinks."""
SHORTEST_PAUSE, LONGEST_PAUSE = 0.1, 1.0


class Pace:
    """Samples CPU use, and sets the pause from it. A race costs at most one extra sample."""

    def __init__(self) -> None:
        self.streams: set[object] = set()
        self._pause = self._share = self._sampled_at = self._cpu_seconds = 0.0

    def share(self) -> float:
        """How much of one core the process has used lately."""
        self._sample()
        return self._share

    def pause(self) -> float:
        """The seconds between two reads of one stream."""
        if len(self.streams) <= UNPACED_STREAMS:
            return 0.0
        self._sample()
        return self._pause

    def _sample(self) -> None:
        if (span := time.monotonic() - self._sampled_at) > SAMPLE_SECONDS:
            before, self._cpu_seconds = self._cpu_seconds, time.process_time()
            self._sampled_at += span
            self._share = (self._cpu_seconds - before) / span
            if self._share > BUSY_SHARE:
                self._pause = min(max(2 * self._pause, SHORTEST_PAUSE), LONGEST_PAUSE)
            else:
                self._pause *= 0.8

    @contextmanager
    def stream(self, has_begun: Callable[[], object]) -> Iterator[Callable[[Read], Read]]:
        """Count one open stream, and yield the wrapper that paces its reads.

        Nothing is held back until `has_begun()`, since the first token is timed.
        """
        emptied_at = 0.0

        def paced_read(read: Read, max_bytes: int, timeout: float | None) -> bytes:
            nonlocal emptied_at
            if has_begun() and (left := emptied_at + self.pause() - time.monotonic()) > 0:
                time.sleep(left)
            data = read(max_bytes, timeout)
            emptied_at = time.monotonic() if len(data) < max_bytes else 0.0
            return data

        self.streams.add(paced_read)
        try:
            yield lambda read: partial(paced_read, read)
        finally:
            self.streams.discard(paced_read)


pace = Pace()
