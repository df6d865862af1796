"""The threads that run beside a worker's steps: its heartbeat, reaper and so on."""

from collections.abc import Callable
from functools import partial
from threading import Event, Thread

from flask_solidloop.engine.api.bulk_actions import keep_applying
from flask_solidloop.engine.maintenance.heartbeat import Heartbeat
from flask_solidloop.engine.maintenance.reaper import keep_reaping
from flask_solidloop.engine.maintenance.retention import keep_pruning
from flask_solidloop.engine.maintenance.scheduler import all_schedules, keep_scheduling
from flask_solidloop.engine.maintenance.waker import keep_waking
from flask_solidloop.engine.runtime.logs import logger
from flask_solidloop.engine.steps.executor import Executor

RESTART_SECONDS = 1.0


class SideThreads:
    """Each is started again if it raises, since without a heartbeat all leases would run out."""

    def __init__(self, executor: Executor, heartbeat: Heartbeat, *, serves_all: bool) -> None:
        self._executor, self._heartbeat, self._stopped = executor, heartbeat, Event()
        bodies: dict[str, Callable[[Event], None]] = {
            "heartbeat": heartbeat.run,
            "watchdog": self._watch_connections,
            "publisher": executor.publisher.run,
            "reaper": partial(keep_reaping, executor.runtime, executor.semaphore, heartbeat),
            "waker": partial(keep_waking, executor.runtime, executor.semaphore),
        }
        if serves_all:
            bodies["pruner"] = partial(keep_pruning, executor.runtime)
            bodies["bulk"] = partial(keep_applying, executor.runtime, executor.semaphore)
        if serves_all and all_schedules(executor.runtime):
            bodies["scheduler"] = partial(keep_scheduling, executor.runtime)
        self.threads = [
            Thread(target=self._run, args=[name, body], name=f"solidloop-{name}", daemon=True)
            for name, body in bodies.items()
        ]

    def start(self) -> None:
        for thread in self.threads:
            thread.start()
        self._heartbeat.has_registered.wait(2)  # Until then, its death would take a lease to show.

    def stop(self) -> None:
        """Ask them to end, without waiting for that."""
        self._stopped.set()
        self._executor.publisher.announce([])
        self._heartbeat.reap_now.set()
        self._executor.runtime.throttling.has_news.set()

    def _watch_connections(self, stopped: Event) -> None:
        while not stopped.wait(1):
            self._executor.runtime.watchdog.check()

    def _run(self, name: str, body: Callable[[Event], None]) -> None:
        while not self._stopped.is_set():
            try:
                return body(self._stopped)
            except BaseException:  # A hook that the reaper runs may raise anything.
                logger.exception("The %s has failed, and is started again", name)
                self._stopped.wait(RESTART_SECONDS)
        return None
