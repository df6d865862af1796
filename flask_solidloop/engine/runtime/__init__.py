"""What the engine knows of one app. It is `app.extensions["solidloop"]`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast
from uuid import UUID

import httpx
import sqlalchemy as sa
from flask import Flask
from flask_sqlalchemy import SQLAlchemy
from sqlalchemy.orm import Session

from flask_solidloop.agent import Agent
from flask_solidloop.config import Settings
from flask_solidloop.engine.runtime.history_cache import HistoryCache
from flask_solidloop.errors import ConfigurationError
from flask_solidloop.store import host_session
from flask_solidloop.store.migrations import check_schema
from flask_solidloop.store.models import Loop
from flask_solidloop.store.queries import roles
from flask_solidloop.store.queries.queue import Queue
from flask_solidloop.store.verb_protocol import Verbs, extension_state

if TYPE_CHECKING:
    from flask_solidloop.engine.streaming.listener import Listener
    from flask_solidloop.middleware.stack import Stack
    from flask_solidloop.middleware.tool_run import ToolRun
    from flask_solidloop.middleware.turn import Turn

AnyAgent = Agent[Any, Any]

NO_ROW = 0
"""The `row_id` of a job that only has its loop look for new messages."""


class JobKind(StrEnum):
    TURN = "solidloop_turn"
    TOOL_CALL = "solidloop_tool_call"
    HOOK = "solidloop_hook"

    @property
    def queue(self) -> Queue:
        return Queue.LLM if self is JobKind.TURN else Queue.TOOL


@dataclass(frozen=True, slots=True)
class Job:
    """A doorbell. It counts only while its row still names it."""

    id: UUID
    kind: JobKind
    loop_id: int
    row_id: int


@dataclass(eq=False, repr=False)
class Runtime:
    app: Flask
    db: SQLAlchemy
    settings: Settings
    agents: dict[str, type[AnyAgent]]
    llm_middlewares: Stack[Turn]
    tool_middlewares: Stack[ToolRun]
    ring: Callable[[sa.Connection, Job, datetime], None]
    """Enqueues a job in the connection's transaction."""
    transports: dict[str, httpx.BaseTransport] = field(default_factory=dict)
    """By agent, in place of its providers' own: see `testing.script`."""
    stand_in: Callable[[], httpx.BaseTransport] | None = None
    """In a test, makes the transport of an agent that has none."""
    history_cache: HistoryCache = field(default_factory=HistoryCache)
    audiences: dict[int, Listener] = field(default_factory=dict)
    verbs: Verbs = field(init=False)
    _schema_is_ready = False

    @cached_property
    def engine(self) -> sa.Engine:
        with self.app.app_context():
            return self.db.engine

    def agent_of(self, loop: Loop) -> AnyAgent:
        if loop.agent not in self.agents:
            raise ConfigurationError(
                f"This app has no agent {loop.agent!r}. Register it with @solidloop.agent."
            )
        return self.agents[loop.agent]._of(loop)

    def transport_of(self, agent: str) -> httpx.BaseTransport | None:
        if agent not in self.transports and self.stand_in:
            return self.transports.setdefault(agent, self.stand_in())
        return self.transports.get(agent)

    def require_schema(self, connection: sa.Connection) -> None:
        if not self._schema_is_ready:
            check_schema(connection)
            self._schema_is_ready = True

    def side_engine(self, *, direct: bool = False) -> sa.Engine:
        """Connects as the host's engine does, but from a new pool, and commits each statement.

        A `direct` one goes past PgBouncer, as LISTEN must.
        """
        url = self.settings.direct_database_uri
        if direct and url:
            return sa.create_engine(url, isolation_level="AUTOCOMMIT")
        pool = self.engine.pool.recreate()
        return sa.create_engine(self.engine.url, pool=pool, isolation_level="AUTOCOMMIT")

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

    def restore_role(self, connection: sa.Connection) -> None:
        """Ends a `SET LOCAL ROLE` of the host's code, since that role may not reach our tables."""
        role = roles.current(connection)
        if role != roles.LOGIN_ROLE and role != self._usual_role:
            roles.set_local(connection, self._usual_role)

    @cached_property
    def _usual_role(self) -> str:
        """That of a new connection. The host may set one as it connects."""
        engine = self.side_engine()
        try:
            with engine.connect() as connection:
                return roles.current(connection)
        finally:
            engine.dispose()

    @cached_property
    def _is_stricter(self) -> bool:
        chosen = self.engine.get_execution_options().get("isolation_level")
        return (chosen or self.engine.dialect.default_isolation_level) != "READ COMMITTED"


def current_runtime() -> Runtime:
    return cast(Runtime, extension_state())
