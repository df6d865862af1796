"""The host's own requests to a loop's MCP server, in the host's transaction."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import sqlalchemy as sa

from flask_solidloop.agent import subject_is_deleted
from flask_solidloop.delegation import Delegation
from flask_solidloop.engine.runtime import Runtime
from flask_solidloop.engine.runtime.agent_settings import servers_of
from flask_solidloop.engine.runtime.failures import SUBJECT_DELETED
from flask_solidloop.engine.steps.call_context import LoopContext
from flask_solidloop.engine.steps.mcp_log import McpLog
from flask_solidloop.engine.steps.turn.initialize import require_unique_names
from flask_solidloop.errors import ConfigurationError, InvalidTransition, did_you_mean
from flask_solidloop.mcp.client import Client
from flask_solidloop.mcp.context import dispatch_state
from flask_solidloop.mcp.results import error_result
from flask_solidloop.mcp.server_errors import McpError
from flask_solidloop.store.host_session import commits_as_savepoints, expire_ours
from flask_solidloop.store.models import McpSession
from flask_solidloop.store.queries import roles, sessions
from flask_solidloop.store.queries.batch import Batch
from flask_solidloop.store.verb_protocol import Json


class HostMcpClient:
    """Sends the host's own requests to one MCP server of a loop.

    `on_change` is called before a session is written: it locks the loop, and tells workers.
    """

    def __init__(
        self, runtime: Runtime, session: McpSession, by: str | None, on_change: Callable[[], None]
    ) -> None:
        agent = runtime.agent_of(session.loop)
        if subject_is_deleted(agent):
            raise InvalidTransition(SUBJECT_DELETED)
        servers = servers_of(agent)
        if session.name not in servers:
            raise ConfigurationError(f"{agent.name}.mcps has no server {session.name!r} any more.")
        self._db = runtime.db.session()
        self._loop_id, self._server = session.loop_id, servers[session.name]
        self._all = sessions.read(self._db.connection(), session.loop_id)
        if (row := next((row for row in self._all if row.id == session.id), None)) is None:
            raise InvalidTransition(f"Loop {self._loop_id} was deleted, or has lost this server.")
        self._row = row
        self._ctx, self._by, self._on_change = LoopContext(agent), by, on_change

    @property
    def failure(self) -> BaseException | None:
        """What a local toolset raised. Its reply names only the class."""
        return dispatch_state(self._ctx).failure

    def call_tool(self, name: str, arguments: Json) -> Json:
        """`name` is the model's name for the tool, or the server's."""
        allowed = list(filter(self._server.allows, self._row.tools))
        tools = {tool.remote_name: tool for tool in allowed} | {tool.name: tool for tool in allowed}
        if name not in tools:
            raise McpError(f"{self._row.name!r} has no tool {name!r}. {did_you_mean(name, tools)}")
        try:
            with self.client() as client:
                return client.call_tool(tools[name], arguments)
        except Delegation:
            return error_result("This tool runs an agent, which only a model's call can wait for.")

    def refresh_tools(self) -> None:
        with self.client() as client:
            offered = self._server.offer(client.list_tools())
        require_unique_names(
            (row.name, offered if row is self._row else row.tools) for row in self._all
        )
        self._on_change()
        sessions.save_tools(self._db.connection(), self._row.id, offered)

    @contextmanager
    def client(self) -> Iterator[Client]:
        """Yield a client. A local toolset's writes join the transaction, unless it fails."""
        log = McpLog(self._loop_id, by=self._by or "host")
        log.session_ids[self._row.name] = self._row.id
        client = Client(
            self._server, self._ctx, log.recorder(self._row.name), self._row.state, by_host=True
        )
        savepoint, has_answered = self._db.begin_nested(), False
        try:
            with commits_as_savepoints(self._db), roles.restored_afterwards(self._db.connection()):
                yield client
                self._db.flush()
                has_answered = dispatch_state(self._ctx).failure is None
        finally:
            (savepoint.commit if has_answered else savepoint.rollback)()
            self._write_log(log)
            if client.state and client.state != self._row.state:
                self._on_change()
                sessions.save_state(self._db.connection(), self._row.id, client.state)
            expire_ours(self._db)

    def _write_log(self, log: McpLog) -> None:
        try:
            with self._db.connection().begin_nested(), Batch(self._db.connection()) as batch:
                log.write(batch)
        except sa.exc.IntegrityError as error:
            raise InvalidTransition(
                f"Loop {self._loop_id} was deleted during the request."
            ) from error
