"""A worker process: Dramatiq's threads, with the keeper, the broadcast and the reaper."""

import logging
import time
from collections.abc import Callable
from functools import partial
from threading import Event, Thread
from typing import Any, cast

import dramatiq
from dramatiq.worker import WorkerThread

from flask_solidloop.engine.maintenance.heartbeat import Heartbeat
from flask_solidloop.engine.maintenance.reaper import reap
from flask_solidloop.engine.maintenance.retention import keep_pruning
from flask_solidloop.engine.runtime import JobKind, Runtime
from flask_solidloop.engine.steps.executor import perform
from flask_solidloop.engine.steps.shift import HAND_BACK_SECONDS, Shift
from flask_solidloop.jobs.broker import Broker
from flask_solidloop.jobs.messages import job_of
from flask_solidloop.mcp.child_pool import children
from flask_solidloop.store.queries.queue import Queue

logger = logging.getLogger("flask_solidloop")


class Worker:
    def __init__(self, runtime: Runtime, threads: int, queues: frozenset[Queue]) -> None:
        self._runtime, self._threads = runtime, threads
        self._shift = Shift(runtime, queues)
        self._heartbeat = Heartbeat(self._shift, threads, self._replace)
        self._stuck: list[Thread] = []
        self._stopped = Event()
        runtime.history_cache.capacity = max(runtime.history_cache.capacity, 2 * threads)

        self._broker = broker = Broker(runtime.side_engine(direct=True), self._usable_threads)
        for kind in JobKind:
            declare = dramatiq.actor(
                actor_name=kind.value, queue_name=kind.queue.value, broker=broker
            )
            declare(partial(self._perform, kind))
        names = {queue.value for queue in queues}
        # By default, each idle thread would wake once a second.
        self._dramatiq = dramatiq.Worker(
            broker, queues=names, worker_threads=threads, worker_timeout=30_000
        )
        self._beside = [
            Thread(target=run, args=[self._stopped], name=f"solidloop-{name}", daemon=True)
            for name, run in [
                ("keeper", self._heartbeat.run),
                ("broadcast", self._shift.broadcast.run),
                ("reaper", self._keep_reaping),
                ("pruner", lambda stopped: keep_pruning(runtime, stopped)),
            ]
        ]

    def start(self) -> None:
        for thread in self._beside:
            thread.start()
        self._dramatiq.start()

    def stop(self, hurry: Callable[[], bool] = lambda: False) -> None:
        """Takes nothing new, lets work finish for SHUTDOWN_SECONDS, and hands the rest back."""
        self._shift.ending = True
        for consumer in self._dramatiq.consumers.values():
            consumer.stop()
        self._broker.wake()
        _wait_for(lambda: hurry() or self._is_idle(), self._runtime.settings.shutdown_seconds)

        handing_back: list[Thread] = []

        def all_is_back() -> bool:
            committers = self._shift.hand_back()
            self._stuck += committers
            handing_back.extend(committers.values())
            return self._is_idle() and not any(thread.is_alive() for thread in handing_back)

        _wait_for(all_is_back, HAND_BACK_SECONDS)
        if handing_back:
            logger.info("Steps handed back to other workers: %s.", len(handing_back))
        self._stopped.set()
        self._shift.broadcast.announce([])
        others = [*self._beside, *self._dramatiq.consumers.values()]
        _wait_for(lambda: not any(thread.is_alive() for thread in others), 1)
        # On a thread, since closing waits for the database, which may be down.
        closing = Thread(target=self._close_broker, daemon=True)
        closing.start()
        children.end_all()
        closing.join(1)

    def _close_broker(self) -> None:
        self._dramatiq.stop(timeout=0)
        self._broker.close()

    def _perform(self, kind: JobKind, *args: Any) -> None:
        perform(self._shift, job_of(kind, *args))

    def _usable_threads(self) -> int:
        return 0 if self._shift.ending else self._threads + self._still_stuck()

    def _still_stuck(self) -> int:
        return (
            len({step.thread for step in list(self._shift.steps)}.intersection(self._stuck))
            if self._stuck
            else 0
        )

    def _is_idle(self) -> bool:
        return not self._broker.claiming.locked() and len(self._broker.taken) <= self._still_stuck()

    def _replace(self, stuck: Thread) -> None:
        """Python cannot kill a thread. It ends if it ever returns, and another takes its place."""
        cast(WorkerThread, stuck).stop()
        self._stuck = [*filter(Thread.is_alive, self._stuck), stuck]
        self._dramatiq.workers.remove(cast(WorkerThread, stuck))
        self._dramatiq._add_worker()
        self._broker.wake()

    def _keep_reaping(self, stopped: Event) -> None:
        settings = self._runtime.settings
        while settings.reap_interval and not stopped.wait(settings.reap_interval):
            # If this worker has lost the database, so may the others: they get a lease to renew.
            if time.monotonic() - self._heartbeat.troubled_at > settings.lease_seconds:
                try:
                    reap(self._runtime, self._heartbeat.id)
                except Exception as error:
                    logger.warning("The reaper has to wait: %s", error.__cause__ or error)


def _wait_for(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
