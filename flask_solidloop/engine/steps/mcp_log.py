"""Collects the exchanges with MCP servers, until there is a transaction to log them in."""

from collections.abc import Callable, Sequence
from urllib.parse import unquote, urlsplit

from flask_solidloop.content import Attachment
from flask_solidloop.redaction import WireRecord
from flask_solidloop.store.queries import events
from flask_solidloop.store.queries.batch import Batch
from flask_solidloop.store.states import EventKind


class McpLog:
    def __init__(self, loop_id: int, **links: int | str | None) -> None:
        self.session_ids: dict[str, int] = {}
        """By the server's name. A session that is being opened gets its id later."""
        self._links = {"loop_id": loop_id, **links}
        self._records: list[tuple[str, WireRecord]] = []

    def recorder(self, server: str) -> Callable[[WireRecord], None]:
        """The function that a client of this server calls with each exchange."""
        return lambda record: self._records.append((server, record))

    def write(
        self,
        batch: Batch,
        stored: Sequence[Attachment] = (),
        results: Sequence[tuple[int, str]] = (),
    ) -> None:
        for server, record in self._records:
            label = f"{record.method} {unquote(urlsplit(record.url).path[1:])}".strip()
            links = self._links | {"mcp_session_id": self.session_ids.get(server)}
            events.log(
                batch, EventKind.MCP, record, links, label=label, stored=stored, results=results
            )
