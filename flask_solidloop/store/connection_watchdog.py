"""Ends database connections that have fallen silent, so that no thread waits on one for good.

TCP keepalives find a peer that is gone. A proxy that still acknowledges packets defeats them, so
the watchdog also asks the server, on a new connection, whether it is working on a long statement.
"""

import logging
import os
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import partial
from threading import Lock
from traceback import walk_stack
from typing import Any
from weakref import WeakKeyDictionary

import psycopg
import sqlalchemy as sa
from psycopg.pq import TransactionStatus

from flask_solidloop.store.transactions import shut_down_socket

logger = logging.getLogger("flask_solidloop")

OWN_SECONDS = 5
"""How long a connection that runs only our own short statements may wait for an answer."""
POOLED_SECONDS = 15
"""The same for one of the host's pool, which may be sending a large value."""
IDLE_SECONDS = 4
"""How long the server must have had nothing to do for a connection that waits for it."""
DEFAULT_PARAMETERS = {
    "connect_timeout": 10,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "keepalives_count": 3,
    "tcp_user_timeout": 25_000,
}

# The server's keepalives free the locks of a machine that is lost. Behind a pooler, which greets
# with a process id of its own making, this does nothing and returns no row.
_ON_CONNECT = """
    SELECT backend_start, set_config('tcp_keepalives_idle', '10', false),
           set_config('tcp_keepalives_interval', '5', false),
           set_config('tcp_keepalives_count', '3', false)
    FROM pg_stat_get_activity(pg_backend_pid()) WHERE pid = {pid} AND backend_start IS NOT NULL"""
_THIS_BACKEND = "FROM pg_stat_activity WHERE pid = :pid AND backend_start = :started_at"
_IS_IDLE = sa.text(f"""
    SELECT coalesce(state LIKE 'idle%' AND now() - state_change > :idle, false)
    {_THIS_BACKEND}""")
_TERMINATE = sa.text(f"SELECT pg_terminate_backend(pid) {_THIS_BACKEND}")


@dataclass(slots=True)
class _Watched:
    is_own: bool
    backend: dict[str, int | datetime] | None
    """What finds its process on the server. `None` behind a pooler."""
    waiting_since: float | None = None
    process: int = field(default_factory=os.getpid)


class ConnectionWatchdog:
    def __init__(
        self, host_engine: sa.Engine, new_engine: Callable[[], AbstractContextManager[sa.Engine]]
    ) -> None:
        """It watches the connections that are opened from now on. Call `check` every second."""
        self._host_engine, self._new_engine = host_engine, new_engine
        self._watched: WeakKeyDictionary[psycopg.Connection[Any], _Watched] = WeakKeyDictionary()
        self._lock = Lock()
        self.watch(host_engine, is_own=False)
        sa.event.listen(host_engine, "checkout", self._on_checkout)

    def watch(self, engine: sa.Engine, *, is_own: bool) -> None:
        sa.event.listen(engine, "do_connect", _add_default_parameters)
        sa.event.listen(engine, "connect", partial(self._on_connect, is_own))

    def check(self) -> None:
        with self._lock:
            watched = [each for each in self._watched.items() if each[1].process == os.getpid()]
        overdue = [(driver, state) for driver, state in watched if _is_overdue(driver, state)]
        if not overdue:
            return
        try:
            with self._new_engine() as engine, engine.connect() as connection:
                silent = [each for each, state in overdue if self._is_silent(connection, state)]
        except sa.exc.SQLAlchemyError as error:
            logger.debug("Connections that wait cannot be checked: %s", error)
            return
        if silent:
            logger.warning("Database connections have fallen silent, and are opened again.")
            # Assume that idle connections are broken too. A LISTEN would never show it.
            self._host_engine.dispose()
            own = [driver for driver, state in watched if state.is_own]
            is_certain = any(state.backend for driver, state in overdue if driver in silent)
            for driver in {*silent, *own} if is_certain else silent:
                shut_down_socket(driver)

    def _is_silent(self, connection: sa.Connection, state: _Watched) -> bool:
        if state.backend is None:  # Nobody can say whether a long query of the host's is running.
            return state.is_own
        idle = timedelta(seconds=IDLE_SECONDS)
        is_idle = connection.scalar(_IS_IDLE, {**state.backend, "idle": idle})
        if is_idle:
            connection.execute(_TERMINATE, state.backend)  # It may hold locks.
        return is_idle is not False

    def _on_connect(self, is_own: bool, driver: psycopg.Connection[Any], record: object) -> None:
        if driver in self._watched:  # A side engine has the listeners of the host's too.
            self._watched[driver].is_own = is_own
            return
        with self._lock:  # It is our own during this statement, which may get no answer either.
            self._watched[driver] = state = _Watched(True, None)
        pid = driver.info.backend_pid
        if row := driver.execute(_ON_CONNECT.format(pid=pid).encode()).fetchone():
            state.backend = {"pid": pid, "started_at": row[0]}
        driver.commit()
        state.is_own = is_own

    def _on_checkout(self, driver: psycopg.Connection[Any], *_: object) -> None:
        if driver not in self._watched:  # It is older than the watchdog.
            self._on_connect(False, driver, None)


def _is_overdue(driver: psycopg.Connection[Any], state: _Watched) -> bool:
    now = time.monotonic()
    is_waiting = driver.pgconn.transaction_status == TransactionStatus.ACTIVE
    state.waiting_since = (state.waiting_since or now) if is_waiting else None
    waited = now - (state.waiting_since or now)
    return waited > (OWN_SECONDS if state.is_own else POOLED_SECONDS) and _has_waiter(driver)


def _has_waiter(driver: psycopg.Connection[Any]) -> bool:
    """Whether a thread is blocked on it. A result that the host reads slowly is active too."""
    frames = (frame for top in sys._current_frames().values() for frame, _ in walk_stack(top))
    code = psycopg.Connection.wait.__code__
    return any(frame.f_code is code and frame.f_locals["self"] is driver for frame in frames)


def _add_default_parameters(
    dialect: object, record: object, arguments: object, parameters: dict[str, Any]
) -> None:
    for name, value in DEFAULT_PARAMETERS.items():
        if name != "connect_timeout" or "PGCONNECT_TIMEOUT" not in os.environ:
            parameters.setdefault(name, value)
