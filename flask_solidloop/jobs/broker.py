"""A private broker, which takes a job from the queue only when a thread is free to start it.

Every use of a name that dramatiq-postgres does not document is in this file.
tests/jobs/test_library_contracts.py fails when a release changes one of them.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import count
from sys import maxsize
from threading import Event, Lock
from typing import Any
from uuid import UUID

import dramatiq
import sqlalchemy as sa
from dramatiq_postgres.broker import QUERIES, PostgresBroker, PostgresConsumer
from dramatiq_postgres.utils import QueryManager, check_conn, raise_connection_error, transaction

from flask_solidloop.store.queries.lanes import Rotation
from flask_solidloop.store.transactions import is_transient, sleep_before_retry

# The library's own are global, and a broker of the host's points them at its schema and prefix.
_QUERIES = QueryManager(QUERIES.queries)


class Broker(PostgresBroker):  # type: ignore[misc]
    """It has no middleware: the stock kind kills an actor at 10 minutes, and retries it."""

    def __init__(self, engine: sa.Engine, worker_id: UUID, threads: Callable[[], int]) -> None:
        super().__init__(pool=_Connections(engine), results=False, middleware=[])
        self.worker_id = str(worker_id)
        self.threads = threads
        self.taken: set[str] = set()
        """The messages that have a thread, in any queue."""
        self.claiming = Lock()
        self.connection: Any = None
        """The one on which all queues' jobs are taken. `claiming` guards it."""
        self.wakeups: dict[str, Event] = {}
        self.waiting: dict[str, Event] = {}
        """The queues that want a thread. They take turns, so no backlog starves another queue."""

    def declare_queue(self, queue_name: str) -> None:
        """Declare no delay queue, which would hold a connection: `available_at` delays our jobs."""
        if queue_name not in self.queues:
            self.queues[queue_name] = True
            self.wakeups[queue_name] = _StickyEvent()
            self.emit_after("declare_queue", queue_name)

    def consume(self, queue_name: str, prefetch: int = 1, timeout: int = 30_000) -> Any:
        """Free threads are the only limit. A prefetch would count the jobs of stuck threads."""
        return _Consumer(broker=self, queue_name=queue_name, prefetch=maxsize, timeout=timeout)

    def maybe_maintenance(self, conn: Any) -> None:
        """The stock kind would requeue and purge the host's jobs too. The reaper does ours."""

    def maybe_heartbeat(self, conn: Any) -> None:
        """Only that maintenance reads these rows, or removes them."""

    def connected(self) -> Any:
        if self.connection is not None:
            with suppress(dramatiq.BrokerConnectionError):
                return check_conn(self.connection)
        self.connection = self.pool.getconn()
        return self.connection

    def close(self) -> None:
        super().close()
        if self.connection is not None:
            self.connection.close()

    def wake(self) -> None:
        for wakeup in self.wakeups.values():
            wakeup.set()

    @property
    def free_threads(self) -> int:
        return self.threads() - len(self.taken)

    def wake_next_queue(self) -> None:
        if self.free_threads > 0:
            for wakeup in list(self.waiting.values())[:1]:
                wakeup.set()


class _Consumer(PostgresConsumer):  # type: ignore[misc]
    wakeup: Event
    buffer: list[dramatiq.Message[Any]]

    def __init__(self, *, broker: Broker, queue_name: str, **options: Any) -> None:
        super().__init__(broker=broker, queue_name=queue_name, **options)
        self._lanes = Rotation(queue_name)
        stock, self.wakeup = self.wakeup, broker.wakeups[queue_name]
        broker.notifier.subscribe(self.channel, self.wakeup)
        broker.notifier.unsubscribe(self.channel, stock)

    def get_consume_conn(self) -> None:
        """The stock consumer would hold a connection of its own."""

    def claim(self, limit: int) -> None:
        broker = self.broker
        with broker.claiming:
            # Register as waiting first, so that a job that ends just now wakes us.
            broker.waiting[self.queue_name] = self.wakeup
            if (free := broker.free_threads) > 0 and next(iter(broker.waiting)) == self.queue_name:
                del broker.waiting[self.queue_name]
                taken = self._take(min(limit, free))
                self.buffer += [dramatiq.Message(**json.loads(message)) for message in taken]
                broker.taken.update(message.message_id for message in self.buffer)
        broker.wake_next_queue()

    @raise_connection_error  # type: ignore[untyped-decorator]
    def _take(self, count: int) -> list[str]:
        with transaction(self.broker.connected()) as cursor:
            return self._lanes.take(cursor.execute, self.broker.worker_id, count)

    @raise_connection_error  # type: ignore[untyped-decorator]
    def requeue(self, messages: Iterable[dramatiq.MessageProxy]) -> None:
        if ids := [message.message_id for message in messages]:
            with self.broker.claiming, transaction(self.broker.connected()) as cursor:
                cursor.execute(_QUERIES.REQUEUE, [ids])

    def ack(self, message: dramatiq.MessageProxy) -> None:
        """The claim's transaction removed its row. If there was none, the reaper enqueues anew."""
        self.in_processing.discard(message.message_id)
        self.broker.taken.discard(message.message_id)
        self.broker.wake_next_queue()

    nack = ack

    def close(self) -> None:
        with self.broker.claiming:
            self.broker.waiting.pop(self.queue_name, None)
            self.broker.taken.difference_update(message.message_id for message in self.buffer)
        super().close()


class _StickyEvent(Event):
    """The consumer clears its flag between claiming and waiting, which loses wake-ups."""

    def clear(self) -> None:
        pass

    def wait(self, timeout: float | None = None) -> bool:
        was_set = super().wait(timeout)
        super().clear()
        return was_set


class _Connections:
    """In place of a pool: the broker keeps its two connections, made as the host makes its own.

    It waits an outage out, since the broker's own retries would sleep for up to 30 s after it.
    """

    def __init__(self, engine: sa.Engine) -> None:
        self._engine = engine

    def getconn(self) -> Any:
        for attempt in count():
            try:
                pooled = self._engine.raw_connection()
            except Exception as error:
                if not is_transient(error):
                    raise
                sleep_before_retry(error, attempt)
            else:
                pooled.detach()
                return pooled.dbapi_connection
        raise AssertionError

    def putconn(self, connection: Any) -> None:
        connection.close()
