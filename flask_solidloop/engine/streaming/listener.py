"""Wakes a process's viewers when their loop changes, with one LISTEN connection for them all."""

import os
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from threading import Condition, Lock, Semaphore, Thread
from typing import Self, cast

import sqlalchemy as sa

from flask_solidloop.engine.runtime import Runtime
from flask_solidloop.engine.runtime.logs import logger
from flask_solidloop.store.queries import live
from flask_solidloop.store.queries.progress import Progress
from flask_solidloop.store.transactions import driver_of

LINGER_SECONDS = 10.0
"""How long the connection stays open after the last viewer has left."""
MAX_READERS = 2
"""How many of the host's pooled connections all viewers together may borrow at a moment."""


class Subscription:
    """Shared by the viewers of one loop, so that those with the same cursor share one read."""

    def __init__(self) -> None:
        self.viewers = 0
        self.notifications = 0
        self._notified = Condition()
        self._reading = Lock()
        self._reads: dict[Hashable, Progress | None] = {}

    def notify(self) -> None:
        with self._notified:
            self._reads = {}
            self.notifications += 1
            self._notified.notify_all()

    def wait(self, seen: int, seconds: float) -> None:
        """Wait for more than `seen` notifications. On a timeout add one, as NOTIFY can be lost."""
        with self._notified:
            if not self._notified.wait_for(lambda: self.notifications != seen, seconds):
                self.notify()

    def read_once(self, key: Hashable, read: Callable[[], Progress | None]) -> Progress | None:
        """Call `read`, unless a viewer has done so with this key since the last notification."""
        with self._reading:
            reads = self._reads
            if key not in reads:
                reads[key] = read()
            return reads[key]


class Listener:
    """Runs a thread that listens for as long as the process has viewers."""

    def __init__(self, runtime: Runtime) -> None:
        self.read_slots = Semaphore(MAX_READERS)
        self._runtime = runtime
        self._subscriptions: dict[int, Subscription] = {}
        self._lock = Lock()
        self._is_listening = False
        self._left_at = 0.0

    @classmethod
    def of(cls, runtime: Runtime) -> Self:
        """This process's listener. A fork inherits no thread, and must not share the socket."""
        known, key = runtime.app.extensions, f"solidloop.listener.{os.getpid()}"
        return cast(Self, known.get(key) or known.setdefault(key, cls(runtime)))

    @contextmanager
    def subscribe(self, loop_id: int) -> Iterator[Subscription]:
        with self._lock:
            if not self._is_listening:
                Thread(target=self._keep_listening, name="solidloop-listener", daemon=True).start()
                self._is_listening = True
            subscription = self._subscriptions.setdefault(loop_id, Subscription())
            subscription.viewers += 1
        try:
            yield subscription
        finally:
            with self._lock:
                subscription.viewers -= 1
                self._left_at = time.monotonic()
                if not subscription.viewers:
                    del self._subscriptions[loop_id]

    def _keep_listening(self) -> None:
        while self._is_wanted(linger=0):
            try:
                with self._runtime.side_engine(direct=True) as engine, engine.connect() as opened:
                    return self._listen(opened)
            except Exception as error:
                logger.debug("Viewers poll until LISTEN works again: %s", error)
                time.sleep(1)
        return None

    def _listen(self, connection: sa.Connection) -> None:
        connection.exec_driver_sql(f"LISTEN {live.CHANNEL}")
        driver = driver_of(connection)
        for subscription in list(self._subscriptions.values()):
            subscription.notify()  # For what happened while nobody listened.
        try:
            while self._is_wanted(LINGER_SECONDS):
                self._runtime.watchdog.check()
                for notice in driver.notifies(timeout=1):
                    for loop_id in filter(str.isdecimal, notice.payload.split(",")):
                        if found := self._subscriptions.get(int(loop_id)):
                            found.notify()
        finally:
            connection.invalidate()  # If it has broken, the pool could not reset it.

    def _is_wanted(self, linger: float) -> bool:
        with self._lock:
            is_lingering = time.monotonic() - self._left_at < linger
            self._is_listening = bool(self._subscriptions) or is_lingering
            return self._is_listening
