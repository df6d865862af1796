"""A worker for one loop and its children, with no broker. Other workers may take its jobs too."""

import logging
import time
from threading import Event, Thread
from uuid import UUID

from flask_solidloop.engine.maintenance.heartbeat import Heartbeat
from flask_solidloop.engine.runtime import Runtime
from flask_solidloop.engine.steps.executor import HAND_BACK_SECONDS, Executor
from flask_solidloop.jobs.side_threads import SideThreads
from flask_solidloop.store.queries import queue
from flask_solidloop.store.transactions import is_transient

logger = logging.getLogger("flask_solidloop")

THREADS = 16
POLL_SECONDS = 0.05


class LoopWorker:
    def __init__(self, runtime: Runtime, loop_id: int) -> None:
        self._runtime, self._loop_id = runtime, loop_id
        self._executor = Executor(runtime)
        self._threads: dict[UUID, Thread] = {}
        self._stuck: set[Thread] = set()
        heartbeat = Heartbeat(self._executor, THREADS, self._stuck.add, serves_queues=False)
        # It reaps too: a worker that took one of these jobs may die, with no other left to notice.
        self._side_threads = SideThreads(self._executor, heartbeat, serves_all=False)
        self._finishing = Event()
        self._dispatcher = Thread(target=self._dispatch, daemon=True)

    def start(self) -> None:
        self._side_threads.start()
        self._dispatcher.start()

    def finish(self) -> None:
        """Returns once nothing is due or running here, the loop's hooks included."""
        self._finishing.set()
        self._dispatcher.join()

    def stop(self) -> None:
        """Hands back what is still running."""
        self._executor.is_stopping = True
        _join(self._executor.hand_back())
        self._side_threads.stop()
        _join([*self._side_threads.threads, self._dispatcher])

    def _dispatch(self) -> None:
        while not self._executor.is_stopping:
            may_finish = self._finishing.is_set()
            try:
                if not self._start_due() and may_finish:
                    return
            except Exception as error:
                if not is_transient(error):
                    logger.exception("Loop %s: its jobs cannot be read", self._loop_id)
                time.sleep(1)
            time.sleep(POLL_SECONDS)

    def _start_due(self) -> bool:
        """Returns whether there is any work."""
        self._threads = {
            job_id: thread
            for job_id, thread in self._threads.items()
            if thread.is_alive() and thread not in self._stuck
        }
        with self._runtime.engine.connect() as connection:
            due = queue.due_in_family(connection, self._loop_id)
        for job in due:
            if job.id not in self._threads and len(self._threads) < THREADS:
                thread = Thread(target=self._executor.perform, args=[job], daemon=True)
                self._threads[job.id] = thread
                thread.start()
        return bool(self._threads)


def _join(threads: list[Thread]) -> None:
    deadline = time.monotonic() + HAND_BACK_SECONDS
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
