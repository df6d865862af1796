"""Bounds the files that a process's turns hold at once, since a request has several copies."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile
from threading import Condition
from typing import Protocol

CAPACITY = 128 * 2**20
THREADS_FOR_CAPACITY = 16
"""A worker with more threads gets more in proportion."""
SMALL_BYTES = 2 * 2**20
"""A turn with no more than this is not counted, so that it never waits behind large ones."""

_malloc_trim = getattr(ctypes.pythonapi, "malloc_trim", None)
"""Gives freed memory back. Otherwise glibc keeps each thread's, and their peaks add up."""


class Holder(Protocol):
    cancelled: bool


class FileSemaphore:
    """A semaphore that counts bytes, and admits turns in the order in which they came.

    The first is admitted whatever its size. One that is cancelled neither waits nor counts, since
    its thread may hang for good.
    """

    def __init__(self) -> None:
        self.threads = 1
        self._sizes: dict[Holder, int] = {}
        self._released = Condition()

    @contextmanager
    def hold(self, holder: Holder, size: int) -> Iterator[None]:
        is_large = size > SMALL_BYTES
        with self._released:
            self._sizes[holder] = size if is_large else 0
            while not self._admits(holder):
                self._released.wait(1)  # Nothing signals a cancellation.
        try:
            if is_large and _malloc_trim:
                _malloc_trim(0)
            yield
        finally:
            with self._released:
                del self._sizes[holder]
                self._released.notify_all()

    def _admits(self, holder: Holder) -> bool:
        if holder.cancelled or not (size := self._sizes[holder]):
            return True
        earlier = takewhile(lambda other: other is not holder, self._sizes)
        taken = sum(self._sizes[other] for other in earlier if not other.cancelled)
        return not taken or taken + size <= CAPACITY * max(1, self.threads / THREADS_FOR_CAPACITY)
