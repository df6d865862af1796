"""Dramatiq's worker. Every use of a name that Dramatiq does not document is in this file.

tests/jobs/test_library_contracts.py fails when a release changes one of them.
"""

from threading import Thread
from typing import cast

import dramatiq
from dramatiq.worker import WorkerThread


class ThreadPool(dramatiq.Worker):
    """The threads that take jobs from the broker, and those that run them."""

    @property
    def consumer_threads(self) -> list[Thread]:
        return list(self.consumers.values())

    def stop_consuming(self) -> None:
        """Take no more jobs. Unlike `stop`, it lets those that were taken start and finish."""
        for consumer in self.consumers.values():
            consumer.stop()

    def replace_thread(self, stuck: Thread) -> None:
        """Start a thread in place of this one, which ends if its job ever returns."""
        thread = cast(WorkerThread, stuck)
        thread.stop()
        self.workers.remove(thread)
        self._add_worker()
