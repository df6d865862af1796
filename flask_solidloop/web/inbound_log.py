"""Writes outside clients' requests to an MCP endpoint to the wire log."""

from __future__ import annotations

import threading
import time
from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sa
from flask import Request

from flask_solidloop.content import storable
from flask_solidloop.mcp import protocol
from flask_solidloop.mcp.connection import address
from flask_solidloop.redaction import Redactor, WireRecord
from flask_solidloop.store.queries import events
from flask_solidloop.store.queries.batch import Batch, resolved
from flask_solidloop.store.states import EventKind
from flask_solidloop.web.auth import Caller

# The host's `auth` may take its credentials from any header, so only known ones are kept.
_KEPT_HEADERS = (
    "Authorization",
    "Content-Type",
    "Mcp-Method",
    "Mcp-Name",
    "Mcp-Protocol-Version",
    "Mcp-Session-Id",
    "Origin",
    "User-Agent",
)
_LONGEST_TEXT = 200
_LONGEST_REFUSED_BODY = 2048


class RefusalLogLimit:
    """Limits how many refused requests a process logs: a burst, and then one a minute."""

    BURST = 50
    SECONDS_EACH = 60.0

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._left = float(self.BURST)
        self._counted_at = time.monotonic()
        self._skipped = 0

    def take(self) -> int | None:
        """Return `None` to skip this refusal, or else how many were skipped before it."""
        with self._lock:
            now = time.monotonic()
            self._left = min(self.BURST, self._left + (now - self._counted_at) / self.SECONDS_EACH)
            self._counted_at = now
            if self._left < 1:
                self._skipped += 1
                return None
            self._left -= 1
            skipped, self._skipped = self._skipped, 0
            return skipped


@dataclass(slots=True)
class InboundEvent:
    """Collects the facts of one request while it is handled, and stores them as an `Event`."""

    toolset: str
    request: Request
    token: str | None = field(repr=False)
    started: float = field(default_factory=time.perf_counter)
    caller: Caller | None = None
    session_id: int | None = None
    event_id: int | None = None
    body: bytes = b""
    message: Any = None

    def store(
        self, connection: sa.Connection, status: int, response: bytes, error: str | None
    ) -> None:
        sent = self.request.headers
        headers = {name: value for name in _KEPT_HEADERS if (value := sent.get(name)) is not None}
        redactor = Redactor("", {}, self.token)

        def brief(text: str) -> str:
            return storable(redactor.text(text)[:_LONGEST_TEXT])

        method, name = self._subject()
        kept = _LONGEST_REFUSED_BODY if status >= 400 else None
        record = WireRecord(
            method=brief(method),
            url=address(self.toolset, brief(name) if method == "tools/call" else None),
            request=redactor.body(self.body)[:kept],
            request_headers={k: brief(v) for k, v in redactor.headers(headers).items()},
            status_code=status,
            response=redactor.body(response)[:kept],
            duration=time.perf_counter() - self.started,
            error=error and redactor.text(error),
        )
        caller = self.caller
        links = {
            "inbound_session_id": self.session_id,
            "by": brief(caller.name if caller else f"unknown at {self.request.remote_addr}"),
            "subject_type": caller.subject_type if caller else None,
            "subject_id": caller.subject_id if caller else None,
        }
        label = brief(f"{method} {name}".strip())
        with Batch(connection) as batch:
            logged = events.log(batch, EventKind.INBOUND, record, links, label=label)
        self.event_id = resolved(logged.event_id)

    def _subject(self) -> tuple[str, str]:
        if not protocol.is_request(self.message):
            return self.request.method, ""
        params = protocol.member(self.message, "params")
        name = params.get("name", params.get("uri"))
        return self.message["method"], name if isinstance(name, str) else ""
