"""A process's viewers, and the one connection on which it listens for them."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from threading import Condition, Lock, Semaphore, Thread
from typing import Any, cast

import psycopg
import sqlalchemy as sa

from flask_solidloop.engine.runtime import Runtime
from flask_solidloop.store.queries import live
from flask_solidloop.store.queries.progress import Progress

logger = logging.getLogger("flask_solidloop")

LINGER_SECONDS = 10.0
"""How long the connection outlasts the last viewer."""
MAX_READERS = 2
"""How many of the host's pooled connections all viewers together may borrow at a moment."""


class Subscription:
    """The viewers of one loop. Those that stand at the same place share one read."""

    def __init__(self) -> None:
        self.viewers = 0
        self.rings = 0
        self._bell = Condition()
        self._reading = Lock()
        self._reads: dict[Hashable, Progress | None] = {}

    def ring(self) -> None:
        with self._bell:
            self._reads = {}
            self.rings += 1
            self._bell.notify_all()

    def wait(self, heard: int, seconds: float) -> None:
        """If nothing rings in time it rings itself, since a notice can be lost."""
        with self._bell:
            if not self._bell.wait_for(lambda: self.rings != heard, seconds):
                self.ring()

    def share(self, place: Hashable, read: Callable[[], Progress | None]) -> Progress | None:
        with self._reading:
            reads = self._reads
            if place not in reads:
                reads[place] = read()
            return reads[place]


class Listener:
    def __init__(self, runtime: Runtime) -> None:
        self.readers = Semaphore(MAX_READERS)
        self.seats = Semaphore(runtime.settings.max_streams)
        """For the responses that stay open, each of which takes a thread of the web server."""
        self._runtime = runtime
        self._rooms: dict[int, Subscription] = {}
        self._lock = Lock()
        self._is_listening = False
        self._left_at = 0.0

    @classmethod
    def of(cls, runtime: Runtime) -> Listener:
        """By process, since a fork inherits no thread and must not use its parent's socket."""
        audiences, pid = runtime.audiences, os.getpid()
        return audiences.get(pid) or audiences.setdefault(pid, cls(runtime))

    @contextmanager
    def room(self, loop_id: int) -> Iterator[Subscription]:
        with self._lock:
            if not self._is_listening:
                Thread(target=self._keep_listening, name="solidloop-listener", daemon=True).start()
                self._is_listening = True
            room = self._rooms.setdefault(loop_id, Subscription())
            room.viewers += 1
        try:
            yield room
        finally:
            with self._lock:
                room.viewers -= 1
                self._left_at = time.monotonic()
                if not room.viewers:
                    del self._rooms[loop_id]

    def _keep_listening(self) -> None:
        while self._is_wanted(linger=0):
            engine = self._runtime.side_engine(direct=True)
            try:
                with engine.connect() as connection:
                    return self._listen(connection)
            except (sa.exc.SQLAlchemyError, psycopg.Error) as error:
                logger.debug("Viewers poll until the database is back: %s", error)
                time.sleep(1)
            finally:
                engine.dispose()
        return None

    def _listen(self, connection: sa.Connection) -> None:
        connection.exec_driver_sql(f"LISTEN {live.CHANNEL}")
        driver = cast("psycopg.Connection[Any]", connection.connection.dbapi_connection)
        for room in list(self._rooms.values()):
            room.ring()  # For what happened while nobody listened.
        try:
            while self._is_wanted(LINGER_SECONDS):
                for notice in driver.notifies(timeout=1):
                    for loop_id in filter(str.isdecimal, notice.payload.split(",")):
                        if found := self._rooms.get(int(loop_id)):
                            found.ring()
        finally:
            connection.invalidate()  # If it has broken, the pool could not reset it.

    def _is_wanted(self, linger: float) -> bool:
        with self._lock:
            self._is_listening = bool(self._rooms) or time.monotonic() - self._left_at < linger
            return self._is_listening
