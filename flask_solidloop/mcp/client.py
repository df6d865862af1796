"""What an agent asks of a server, the same over every transport."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from flask_solidloop.mcp import elicitation, headers, protocol
from flask_solidloop.mcp.call_listener import CallListener
from flask_solidloop.mcp.configured_server import ConfiguredServer
from flask_solidloop.mcp.connection import Connection
from flask_solidloop.mcp.context import CallContext
from flask_solidloop.mcp.offers import OfferedTool
from flask_solidloop.mcp.protocol import Code, Json
from flask_solidloop.mcp.results import as_text
from flask_solidloop.mcp.server_errors import McpError
from flask_solidloop.mcp.transport import SessionState
from flask_solidloop.redaction import WireRecord

logger = logging.getLogger("flask_solidloop")

MAX_PAGES = 1000
MAX_ROUNDS = 10

_LISTED_AS = {"resources/templates": "resourceTemplates"}


class Client:
    """Makes one loop's requests to one server, and connects first if it has no `state`.

    `by_host` marks requests that the host's code made, and not a model.
    """

    def __init__(
        self,
        server: ConfiguredServer,
        ctx: CallContext,
        log: Callable[[WireRecord], object],
        state: SessionState | None = None,
        *,
        by_host: bool = False,
    ) -> None:
        self.server = server
        if state and server.is_stateless:
            state = replace(state, has_writes=False, was_lost=False)
        self.state = state
        """Any request may change it, also one that fails: store it afterwards."""
        self._ctx = ctx
        self._log = log
        self._by_host = by_host

    def connect(self) -> tuple[SessionState, list[Json]]:
        """The server as it is now, and its tools. A session that still works is kept."""
        if self.state and self.state.session_id:
            with suppress(McpError):
                tools = self.list_tools()
                return self.state, tools
        tools = self.list_tools(in_new_session=True)
        assert self.state is not None
        return self.state, tools

    def list_tools(self, *, in_new_session: bool = False) -> list[Json]:
        tools = self._list("tools", in_new_session=in_new_session)
        if self.server.kind == "http" and self.state and self.state.era == "modern":
            for tool in list(tools):
                if not headers.can_mirror(protocol.member(tool, "inputSchema")):
                    logger.warning("%r is left out: its x-mcp-header is invalid", tool["name"])
                    tools.remove(tool)
        return tools

    def call_tool(self, tool: OfferedTool, arguments: Json) -> Json:
        meta = {protocol.IDEMPOTENCY_KEY: self._ctx.idempotency_key}
        params = {"name": tool.remote_name, "arguments": tool.decoded(arguments), "_meta": meta}
        if self.server.kind == "in_process" or self._by_host:
            return self._complete("tools/call", params, tool)
        listener = CallListener(self.server, self._ctx)
        meta["progressToken"] = listener.progress_token
        try:
            result = self._complete("tools/call", params, tool, listener)
        except McpError as error:
            if not listener.asking or error.status:
                raise
            raise listener.asking from None
        # A tool that has succeeded without its answer must not run a second time.
        if listener.asking and result.get("isError") is True:
            raise listener.asking
        return result

    def list_prompts(self) -> list[Json]:
        return self._list("prompts")

    def get_prompt(self, name: str, arguments: Json | None = None) -> Json:
        texts = {key: as_text(value) for key, value in (arguments or {}).items()}
        return self._complete("prompts/get", {"name": name, "arguments": texts})

    def list_resources(self) -> list[Json]:
        return self._list("resources", key="uri")

    def list_resource_templates(self) -> list[Json]:
        return self._list("resources/templates", key="uriTemplate")

    def read_resource(self, uri: str) -> Json:
        return self._complete("resources/read", {"uri": uri})

    @contextmanager
    def _connection(self) -> Iterator[Connection]:
        connection = Connection(
            self.server, self._ctx, self._log, self.state, by_host=self._by_host
        )
        try:
            yield connection
        finally:
            self.state = connection.state
            connection.close()

    def _list(self, kind: str, key: str = "name", *, in_new_session: bool = False) -> list[Json]:
        entries: dict[str, Json] = {}
        cursors: list[str] = []
        with self._connection() as connection:
            if in_new_session:
                connection.reopen()
            while len(cursors) < MAX_PAGES:
                try:
                    page = connection.request(
                        f"{kind}/list", {"cursor": cursors[-1]} if cursors else {}
                    )
                except McpError as error:
                    declared = connection.state is None or kind in connection.state.capabilities
                    if error.code != Code.METHOD_NOT_FOUND or declared:
                        raise
                    return []
                listed, cursor = page.get(_LISTED_AS.get(kind, kind)), page.get("nextCursor")
                for entry in listed if isinstance(listed, list) else []:
                    if _has_texts(entry, "name", key):
                        entries[entry[key]] = entry
                if not isinstance(cursor, str) or cursor in cursors:
                    return list(entries.values())
                cursors.append(cursor)
        raise McpError(f"{self.server.name!r} lists {kind} on more than {MAX_PAGES} pages.")

    def _complete(
        self,
        method: str,
        params: Json,
        tool: OfferedTool | None = None,
        listener: CallListener | None = None,
    ) -> Json:
        """Send a request, and repeat it while the server answers `input_required`."""
        resumed: Json = {}
        with self._connection() as connection:
            if listener:
                connection.listen_with(listener)
            for round_ in range(MAX_ROUNDS):
                result = connection.request(method, params | resumed, tool)
                if result.get("resultType") != "input_required":
                    return result
                resumed = {key: result[key] for key in ("requestState",) if key in result}
                if asked := protocol.member(result, "inputRequests"):
                    responses = {key: self._respond(asked[key], listener) for key in sorted(asked)}
                    resumed["inputResponses"] = responses
                time.sleep(0.05 * round_)
        raise McpError(f"{self.server.name!r} had no result after {MAX_ROUNDS} rounds.")

    def _respond(self, request: object, listener: CallListener | None) -> Json:
        if not isinstance(request, dict) or request.get("method") != elicitation.METHOD:
            raise McpError(
                f"{self.server.name!r} asks for sampling or roots, which we do not offer."
            )
        params = protocol.member(request, "params")
        return listener.response_to(params) if listener else {"action": "decline"}


def _has_texts(entry: object, *keys: str) -> bool:
    return isinstance(entry, dict) and all(isinstance(entry.get(key), str) for key in keys)
