"""An outside MCP client's session with one of our toolsets."""

from __future__ import annotations

from datetime import datetime
from typing import Any
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import ARRAY
from sqlalchemy.orm import Mapped, mapped_column, relationship

from flask_solidloop.store.models.base import JSON, About, Base, Id, Stamp, owner, where_set
from flask_solidloop.store.models.event import Event


class McpInboundSession(Base, About):
    """An outside MCP client's session with a toolset. Its subject is who opened it."""

    __tablename__ = "mcp_inbound_sessions"
    __table_args__ = (
        sa.UniqueConstraint("digest"),
        where_set("mcp_inbound_sessions_by_subject", "subject_id", "subject_type"),
        sa.Index("mcp_inbound_sessions_by_last_used_at", "last_used_at"),
    )

    id: Mapped[Id]
    _digest: Mapped[str] = mapped_column("digest")
    """A SHA-256 of the endpoint, the principal and the session id. Only the client has the id."""
    toolset: Mapped[str]
    by: Mapped[str]
    """The principal's name, which also one that is not a row has."""
    protocol_version: Mapped[str]
    client_info: Mapped[dict[str, Any] | None] = mapped_column(JSON)
    capabilities: Mapped[dict[str, Any] | None] = mapped_column(JSON)
    created_at: Mapped[Stamp]
    last_used_at: Mapped[Stamp]
    ended_at: Mapped[datetime | None]

    events: Mapped[list[Event]] = relationship(order_by=Event.id, viewonly=True)


class InboundCall(Base):
    """A call in a session that has asked its client a question. Its texts are JSON."""

    __tablename__ = "mcp_inbound_calls"
    __table_args__ = (sa.Index("mcp_inbound_calls_by_session", "session_id"),)

    id: Mapped[UUID] = mapped_column(primary_key=True)
    session_id: Mapped[int] = owner("mcp_inbound_sessions")
    request_id: Mapped[str]
    message: Mapped[str]
    round: Mapped[str | None]
    asked: Mapped[str | None]
    """The id of our request that the client has yet to answer."""
    outbox: Mapped[list[str]] = mapped_column(ARRAY(sa.Text), server_default="{}")
    """The messages for the call's open response."""
    expires_at: Mapped[Stamp]
