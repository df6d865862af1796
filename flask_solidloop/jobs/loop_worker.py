"""A worker for one loop and its children, with no broker. Other workers may take its jobs too."""

import logging
import time
from threading import Event, Thread
from uuid import UUID

from flask_solidloop.engine.maintenance.heartbeat import Heartbeat
from flask_solidloop.engine.maintenance.reaper import reap
from flask_solidloop.engine.runtime import Job, JobKind, Runtime
from flask_solidloop.engine.steps.executor import perform
from flask_solidloop.engine.steps.shift import HAND_BACK_SECONDS, Shift
from flask_solidloop.store.queries import family_jobs
from flask_solidloop.store.transactions import is_transient

logger = logging.getLogger("flask_solidloop")

THREADS = 16
LOOK_SECONDS = 0.05


class LoopWorker:
    def __init__(self, runtime: Runtime, loop_id: int) -> None:
        self._runtime, self._loop_id = runtime, loop_id
        self._shift = Shift(runtime)
        self._threads: dict[UUID, Thread] = {}
        self._stuck: set[Thread] = set()
        self._heartbeat = Heartbeat(self._shift, THREADS, self._stuck.add, serves_queues=False)
        self._stopped, self._finishing = Event(), Event()
        self._dispatcher = Thread(target=self._dispatch, daemon=True)
        self._beside = [
            Thread(target=run, args=[self._stopped], daemon=True)
            for run in (self._heartbeat.run, self._shift.broadcast.run)
        ]

    def start(self) -> None:
        for thread in [*self._beside, self._dispatcher]:
            thread.start()

    def finish(self) -> None:
        """Returns once nothing is due or running here, the loop's hooks included."""
        self._finishing.set()
        self._dispatcher.join()

    def stop(self) -> None:
        """Hands back what is still running."""
        self._shift.ending = True
        _join(list(self._shift.hand_back().values()))
        self._stopped.set()
        self._shift.broadcast.announce([])
        _join([*self._beside, self._dispatcher])

    def _dispatch(self) -> None:
        settings, reaped_at = self._runtime.settings, time.monotonic()
        while not self._stopped.wait(LOOK_SECONDS) and not self._shift.ending:
            may_finish = self._finishing.is_set()
            try:
                if not self._start_due() and may_finish:
                    return
                # A worker that took one of these jobs may die, with no other left to notice.
                now = time.monotonic()
                is_calm = now - self._heartbeat.troubled_at > settings.lease_seconds
                if settings.reap_interval and now - reaped_at > settings.reap_interval and is_calm:
                    reaped_at = now
                    reap(self._runtime)
            except Exception as error:
                if not is_transient(error):
                    logger.exception("Loop %s: its jobs cannot be read", self._loop_id)
                self._stopped.wait(1)

    def _start_due(self) -> bool:
        """Returns whether there is any work."""
        self._threads = {
            job_id: thread
            for job_id, thread in self._threads.items()
            if thread.is_alive() and thread not in self._stuck
        }
        with self._runtime.engine.connect() as connection:
            due = family_jobs.due(connection, self._loop_id)
        for job_id, kind, loop_id, row_id in due:
            if job_id not in self._threads and len(self._threads) < THREADS:
                job = Job(job_id, JobKind[kind], loop_id, row_id)
                self._threads[job_id] = Thread(target=perform, args=[self._shift, job], daemon=True)
                self._threads[job_id].start()
        return bool(self._threads)


def _join(threads: list[Thread]) -> None:
    deadline = time.monotonic() + HAND_BACK_SECONDS
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
