"""What every layer of the engine needs: the app's `Runtime`, its settings, caches and logs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import cast

import httpx
import sqlalchemy as sa
from flask import Flask
from flask_sqlalchemy import SQLAlchemy
from sqlalchemy.orm import Session

from flask_solidloop.agent import AnyAgent, agent_for, overrides
from flask_solidloop.config import Settings
from flask_solidloop.engine.runtime.file_semaphore import FileSemaphore
from flask_solidloop.engine.runtime.history_cache import HistoryCache
from flask_solidloop.engine.runtime.throttling_state import ThrottlingState
from flask_solidloop.errors import ConfigurationError
from flask_solidloop.mcp.questions import Asking
from flask_solidloop.middleware.stack import Stack
from flask_solidloop.middleware.tool_run import ToolRun
from flask_solidloop.middleware.turn import Turn
from flask_solidloop.store import host_session
from flask_solidloop.store.connection_watchdog import ConnectionWatchdog
from flask_solidloop.store.migrations import check_schema
from flask_solidloop.store.models import Loop
from flask_solidloop.store.queries import loops, roles
from flask_solidloop.store.queries.batch import Batch
from flask_solidloop.store.queries.queue import Job, Placement
from flask_solidloop.store.queries.rows import LoopRow
from flask_solidloop.store.verb_protocol import Verbs, extension_state


@dataclass(eq=False, repr=False)
class Runtime:
    """What the engine knows of one Flask app. It is `app.extensions["solidloop"]`."""

    app: Flask
    db: SQLAlchemy
    settings: Settings
    agents: dict[str, type[AnyAgent]]
    llm_middlewares: Stack[Turn]
    tool_middlewares: Stack[ToolRun]
    enqueue: Callable[[Batch, Job, Placement], None]
    """Adds a job to a transaction's writes."""
    transports: dict[str, httpx.BaseTransport] = field(default_factory=dict)
    """By agent, in place of its providers' own: see `testing.script`."""
    default_transport: Callable[[], httpx.BaseTransport] | None = None
    """In a test, makes the transport of an agent that has none."""
    history_cache: HistoryCache = field(default_factory=HistoryCache)
    file_semaphore: FileSemaphore = field(default_factory=FileSemaphore)
    shared_quirks: frozenset[str] = frozenset()
    """What one loop has learned about a model that holds for every loop."""
    verbs: Verbs = field(init=False)
    _schema_is_ready = False

    @cached_property
    def engine(self) -> sa.Engine:
        with self.app.app_context():
            return self.db.engine

    @cached_property
    def watchdog(self) -> ConnectionWatchdog:
        """Made on first use, so a process with no worker and no viewer has its pool untouched."""
        return ConnectionWatchdog(self.engine, self.side_engine)

    @cached_property
    def throttling(self) -> ThrottlingState:
        return ThrottlingState(self.engine, self.side_engine)

    def agent_of(self, loop: Loop | LoopRow) -> AnyAgent:
        if loop.agent not in self.agents:
            raise ConfigurationError(
                f"This app has no agent {loop.agent!r}. Register it with @solidloop.agent."
            )
        return agent_for(self.agents[loop.agent], loop)

    @contextmanager
    def context_of(self, agent: AnyAgent) -> Iterator[None]:
        """Enter `agent.context()`. What is written inside is flushed inside, under any role."""
        if not overrides(type(agent), "context"):
            yield
            return
        session, raised = self.db.session(), None
        with agent.context():
            try:
                try:
                    yield
                except BaseException as error:
                    if not isinstance(error, Exception | Asking):  # `defer` keeps the writes.
                        session.flush()
                    raise
                session.flush()
            except BaseException as error:
                raised = error
                raise
        if raised:  # The host's context has swallowed it, which must not pass a check or a rule.
            raise raised
        if host_session.connections_of(session):
            self.restore_role(session.connection())

    def transport_of(self, agent: str) -> httpx.BaseTransport | None:
        if agent not in self.transports and self.default_transport:
            return self.transports.setdefault(agent, self.default_transport())
        return self.transports.get(agent)

    def require_schema(self, connection: sa.Connection) -> None:
        if not self._schema_is_ready:
            check_schema(connection)
            self._schema_is_ready = True

    @contextmanager
    def side_engine(self, *, direct: bool = False) -> Iterator[sa.Engine]:
        """An engine that connects as the host's does, from a new pool, and commits each statement.

        A `direct` one goes past PgBouncer, as LISTEN must.
        """
        watchdog = self.watchdog  # First, so that the copy of the pool has its listeners.
        if direct and (url := self.settings.direct_database_uri):
            engine = sa.create_engine(url, isolation_level="AUTOCOMMIT")
        else:
            pool = self.engine.pool.recreate()
            engine = sa.create_engine(self.engine.url, pool=pool, isolation_level="AUTOCOMMIT")
        watchdog.watch(engine, is_own=True)
        try:
            yield engine
        finally:
            engine.dispose()

    @contextmanager
    def fresh_session(
        self, on_begin: Callable[[sa.Connection], None] | None = None
    ) -> Iterator[Session]:
        """A new app context, whose `db.session` is READ COMMITTED whatever the host's default."""

        def begin(connection: sa.Connection) -> None:
            if connection.engine is self.engine and self._is_stricter:
                connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
            if on_begin:
                on_begin(connection)

        with self.app.app_context():
            session = host_session.pin(self.db.session)
            host_session.on_begin(session, begin)
            yield session

    def is_deleted(self, loop_id: int) -> bool:
        """Asked on a connection of its own, since the caller's transaction may have failed."""
        with (
            suppress(sa.exc.SQLAlchemyError),
            self.side_engine() as engine,
            engine.connect() as own,
        ):
            return loops.status_of(own, loop_id) is None
        return False

    def restore_role(self, connection: sa.Connection) -> None:
        """Ends a `SET LOCAL ROLE` of the host's code, since that role may not reach our tables."""
        role = roles.current(connection)
        if role != roles.LOGIN_ROLE and role != self._usual_role:
            roles.set_local(connection, self._usual_role)

    @cached_property
    def _usual_role(self) -> str:
        """That of a new connection. The host may set one as it connects."""
        with self.side_engine() as engine, engine.connect() as connection:
            return roles.current(connection)

    @cached_property
    def _is_stricter(self) -> bool:
        chosen = self.engine.get_execution_options().get("isolation_level")
        return (chosen or self.engine.dialect.default_isolation_level) != "READ COMMITTED"


def current_runtime() -> Runtime:
    return cast(Runtime, extension_state())
