"""Keeps a process's viewers to a share of its threads, its memory and its time."""

import os
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from threading import Lock, Thread, current_thread
from typing import Self, cast
from weakref import WeakSet
from wsgiref.types import WSGIEnvironment

from flask_solidloop.engine.runtime import Runtime
from flask_solidloop.web import wsgi_server

POLL_SPACING = 0.01
"""The seconds that each poll is given for the host's view, besides twice our own CPU time."""
LONGEST_POLL_DELAY = 60.0
READ_SHARE = 0.3
"""The part of each second that requests may spend on their first read."""
READ_BURST = 0.2
"""The seconds of reading that a process saves up while it has few requests."""


class ViewerLimits:
    def __init__(self, max_streams: int, server_threads: int | None) -> None:
        self._max_streams, self._server_threads = max_streams, server_threads
        self._seen_threads = WeakSet[Thread]()
        self._taken = Counter[str]()
        self._next_poll = 0.0
        self._read_seconds, self._refilled_at = READ_BURST, time.monotonic()
        self._lock = Lock()

    @classmethod
    def of(cls, runtime: Runtime, environ: WSGIEnvironment) -> Self:
        """This process's limits. Call it in the request."""
        known, key = runtime.app.extensions, f"solidloop.viewer_limits.{os.getpid()}"
        if key not in known:
            threads = wsgi_server.thread_count(environ)
            known.setdefault(key, cls(runtime.settings.max_streams, threads))
        return cast(Self, known[key])

    def open_stream(self) -> AbstractContextManager[bool]:
        """Whether a response may stay open. Of two threads, one is kept for large writes."""
        threads = self._threads()
        return self._slot("stream", min(self._max_streams, threads // 2 if threads > 2 else 0))

    @property
    def has_streams(self) -> bool:
        """Whether the server is known to have threads for any open stream."""
        return (self._server_threads or 0) > 2 and self._max_streams > 0

    def large_write(self) -> AbstractContextManager[bool]:
        """Whether a response may send more than a socket's buffer takes, and so wait for it."""
        return self._slot("write", 2 if self._threads() >= 8 else 1)

    def poll_delay(self, cpu_seconds: float) -> float:
        """Book a viewer's next request after all the others'. Returns the seconds until then."""
        with self._lock:
            now = time.monotonic()
            delay = min(max(self._next_poll - now, 0), LONGEST_POLL_DELAY)
            self._next_poll = now + delay + POLL_SPACING + 2 * cpu_seconds
            return delay

    def may_read(self) -> bool:
        """Whether the token bucket of reading time has any left for another request."""
        with self._lock:
            now = time.monotonic()
            refill, self._refilled_at = READ_SHARE * (now - self._refilled_at), now
            self._read_seconds = min(self._read_seconds + refill, READ_BURST)
            return self._read_seconds > 0

    def count_read(self, seconds: float) -> None:
        """Take a request's first read from the bucket. One slow read does not empty it."""
        with self._lock:
            self._read_seconds = max(self._read_seconds - min(seconds, READ_BURST / 2), -READ_BURST)

    def _threads(self) -> int:
        """A server that does not tell has at least the threads that have served viewers."""
        with self._lock:
            self._seen_threads.add(current_thread())
            return self._server_threads or sum(each.is_alive() for each in self._seen_threads)

    @contextmanager
    def _slot(self, kind: str, most: int) -> Iterator[bool]:
        with self._lock:
            is_free = self._taken[kind] < most
            self._taken[kind] += is_free
        try:
            yield is_free
        finally:
            with self._lock:
                self._taken[kind] -= is_free
