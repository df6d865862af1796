"""An event: one exchange on the wire, with a model, an MCP server or an MCP client."""

from __future__ import annotations

from typing import TYPE_CHECKING

import sqlalchemy as sa
from sqlalchemy.orm import Mapped, mapped_column, relationship

from flask_solidloop.store.models import attachments, quoted_results, request_diff
from flask_solidloop.store.models.base import (
    JSON,
    About,
    Base,
    Count,
    Id,
    Ref,
    Stamp,
    one_of,
    owner,
    table_of,
    where_set,
)
from flask_solidloop.store.states import EventKind

if TYPE_CHECKING:
    from flask_solidloop.store.models.loop import Loop


class Event(Base, About):
    """One request and its response in the wire log, with credentials redacted.

    It belongs to a loop, unless it came from an outside MCP client. Only then has it a subject.
    """

    __tablename__ = "events"
    __table_args__ = (
        sa.CheckConstraint("(loop_id IS NULL) = (kind = 'inbound')", name="outbound_has_a_loop"),
        where_set("events_by_loop", "loop_id", "id"),
        where_set("events_by_inbound_session", "inbound_session_id", "id"),
        where_set("events_by_subject", "subject_id", "subject_type"),
        sa.Index("events_by_created_at", "created_at"),
        sa.Index("events_inbound", "id", postgresql_where=sa.text("kind = 'inbound'")),
        sa.Index(
            "events_failed",
            "id",
            postgresql_where=sa.text("error IS NOT NULL OR status_code >= 400"),
        ),
        sa.Index(
            "events_by_asker",
            "by",
            postgresql_where=sa.text("by IS NOT NULL AND loop_id IS NOT NULL"),
        ),
    )

    id: Mapped[Id]
    kind: Mapped[EventKind] = one_of(EventKind, "kind")
    label: Mapped[str | None]
    """The model, or the MCP method and what it names."""
    loop_id: Mapped[int | None] = owner("loops")
    inbound_session_id: Mapped[int | None] = owner("mcp_inbound_sessions")
    # These are looked up within a loop and deleted with it, so they need no key or index.
    message_id: Mapped[Ref | None]
    tool_call_id: Mapped[Ref | None]
    mcp_session_id: Mapped[Ref | None]
    by: Mapped[str | None]
    """Who made the request, if it was not the agent."""
    method: Mapped[str]
    url: Mapped[str]
    status_code: Mapped[int | None]
    duration: Mapped[float]
    error: Mapped[str | None]
    request_headers: Mapped[dict[str, str]] = mapped_column(JSON)
    response_headers: Mapped[dict[str, str]] = mapped_column(JSON)
    created_at: Mapped[Stamp]

    # The request is that of the event `base_id`, with all but its first `kept_head` and its last
    # `kept_tail` bytes replaced by `request_change`.
    _base_id: Mapped[Ref | None] = mapped_column("base_id")
    _kept_head: Mapped[Count] = mapped_column("kept_head")
    _kept_tail: Mapped[Count] = mapped_column("kept_tail")
    _request_change: Mapped[bytes] = mapped_column("request_change", deferred=True)
    _response_body: Mapped[bytes] = mapped_column("response_body", deferred=True)

    loop: Mapped[Loop | None] = relationship(viewonly=True)

    @property
    def request(self) -> str:
        """The body that was sent, exactly."""
        body, _ = request_diff.rebuild(self._session.connection(), table_of(Event), self.id)
        return self._text(body)

    @property
    def response(self) -> str:
        """The body that came back."""
        connection = self._session.connection()
        return self._text(*quoted_results.put_back(connection, self.loop_id, [self._response_body]))

    def _text(self, body: bytes) -> str:
        if self.loop_id is not None:
            body = attachments.put_back(self._session.connection(), self.loop_id, body)
        return body.decode(errors="replace")
