"""A worker process: Dramatiq's threads, and the side threads."""

import logging
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from threading import Thread
from typing import Any

import dramatiq

from flask_solidloop.engine.maintenance.heartbeat import Heartbeat
from flask_solidloop.engine.runtime import Runtime
from flask_solidloop.engine.steps.executor import HAND_BACK_SECONDS, Executor
from flask_solidloop.jobs.broker import Broker
from flask_solidloop.jobs.encoding import job_of
from flask_solidloop.jobs.side_threads import SideThreads
from flask_solidloop.jobs.thread_pool import ThreadPool
from flask_solidloop.mcp.child_pool import children
from flask_solidloop.store.queries.queue import JobKind, Queue

logger = logging.getLogger("flask_solidloop")


class Worker:
    def __init__(self, runtime: Runtime, threads: int, queues: frozenset[Queue]) -> None:
        self._runtime, self._threads = runtime, threads
        self._executor = Executor(runtime, queues, threads)
        heartbeat = Heartbeat(self._executor, threads, self._replace_thread)
        self._stuck: list[Thread] = []
        self._side_threads = SideThreads(self._executor, heartbeat, serves_all=True)
        self._resources = ExitStack()
        runtime.history_cache.max_loops = max(runtime.history_cache.max_loops, 2 * threads)
        runtime.file_semaphore.threads = threads

        engine = self._resources.enter_context(runtime.side_engine(direct=True))
        self._broker = broker = Broker(engine, heartbeat.worker_id, self._usable_threads)
        for kind in JobKind:
            declare = dramatiq.actor(
                actor_name=kind.value, queue_name=kind.queue.value, broker=broker
            )
            declare(partial(self._perform, kind))
        names = {queue.value for queue in queues}
        # By default, each idle thread would wake once a second.
        self._pool = ThreadPool(broker, queues=names, worker_threads=threads, worker_timeout=30_000)

    def start(self) -> None:
        self._side_threads.start()
        self._pool.start()

    def stop(self, hurry: Callable[[], bool] = lambda: False) -> None:
        """Takes nothing new, lets work finish for SHUTDOWN_SECONDS, and hands the rest back."""
        self._executor.is_stopping = True
        self._pool.stop_consuming()
        self._broker.wake()
        _wait_for(lambda: hurry() or self._is_idle(), self._runtime.settings.shutdown_seconds)

        handing_back: list[Thread] = []

        def hand_back_and_check_done() -> bool:
            handing_back.extend(self._executor.hand_back())
            return self._is_idle() and not any(thread.is_alive() for thread in handing_back)

        _wait_for(hand_back_and_check_done, HAND_BACK_SECONDS)
        if handing_back:
            logger.info("Steps handed back to other workers: %s.", len(handing_back))
        self._side_threads.stop()
        others = [*self._side_threads.threads, *self._pool.consumer_threads]
        _wait_for(lambda: not any(thread.is_alive() for thread in others), 1)
        # On a thread, since closing waits for the database, which may be down.
        closing = Thread(target=self._close_broker, daemon=True)
        closing.start()
        children.end_all()
        closing.join(1)

    @property
    def has_too_many_hung_threads(self) -> bool:
        """Whether as many threads as it was given are still hanging, a lease past their timeout."""
        long_ago = time.monotonic() - self._runtime.settings.lease_seconds
        steps = [step for step in list(self._executor.steps) if not step.has_waited_for_lock]
        return sum(step.preempted and step.deadline < long_ago for step in steps) >= self._threads

    def _close_broker(self) -> None:
        self._pool.stop(timeout=0)
        self._broker.close()
        self._resources.close()

    def _perform(self, kind: JobKind, *args: Any) -> None:
        self._executor.perform(job_of(kind, *args))

    def _usable_threads(self) -> int:
        return self._threads + self._still_stuck() if self._executor.takes_work else 0

    def _still_stuck(self) -> int:
        return (
            len({step.thread for step in list(self._executor.steps)}.intersection(self._stuck))
            if self._stuck
            else 0
        )

    def _is_idle(self) -> bool:
        """Whether every job is done, but for those whose steps another thread has ended."""
        given_up = sum(step.preempted for step in list(self._executor.steps))
        return not self._broker.claiming.locked() and len(self._broker.taken) <= given_up

    def _replace_thread(self, stuck: Thread) -> None:
        """Python cannot kill a thread. So one that is stuck in a step gets a replacement."""
        if stuck not in self._stuck:
            self._stuck = [*filter(Thread.is_alive, self._stuck), stuck]
            self._pool.replace_thread(stuck)
            self._broker.wake()


def _wait_for(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
