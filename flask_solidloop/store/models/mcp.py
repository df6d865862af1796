"""The MCP servers that a loop is connected to, and the tools that its model sees."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import sqlalchemy as sa
from sqlalchemy.orm import Mapped, mapped_column, relationship

from flask_solidloop.store.models.base import JSON, Base, Flag, Id, Stamp, owner
from flask_solidloop.store.verb_protocol import Json, verbs

if TYPE_CHECKING:
    from flask_solidloop.store.models.loop import Loop


class McpSession(Base):
    """Its calls return the server's result as MCP has it, and join the caller's transaction."""

    __tablename__ = "mcp_sessions"
    __table_args__ = (sa.UniqueConstraint("loop_id", "name"),)

    id: Mapped[Id]
    loop_id: Mapped[int] = owner("loops")
    name: Mapped[str]
    transport: Mapped[str]
    _era: Mapped[str] = mapped_column("era")
    protocol_version: Mapped[str]
    session_id: Mapped[str | None]
    server_info: Mapped[dict[str, Any] | None] = mapped_column(JSON)
    capabilities: Mapped[dict[str, Any] | None] = mapped_column(JSON)
    instructions: Mapped[str | None]
    _has_writes: Mapped[Flag] = mapped_column("has_writes")
    _was_lost: Mapped[Flag] = mapped_column("was_lost")
    created_at: Mapped[Stamp]

    loop: Mapped[Loop] = relationship(viewonly=True)
    tools: Mapped[list[McpTool]] = relationship(order_by="McpTool.id", viewonly=True)

    def call_tool(self, name: str, arguments: Json | None = None, *, by: object = None) -> Json:
        """Calls a tool as the loop's principal. The model does not see it; no approval is asked."""
        return verbs().mcp(self, by).call_tool(name, arguments or {})

    def get_prompt(self, name: str, arguments: Json | None = None, *, by: object = None) -> Json:
        with verbs().mcp(self, by).client() as client:
            return client.get_prompt(name, arguments or {})

    def read_resource(self, uri: str, *, by: object = None) -> Json:
        with verbs().mcp(self, by).client() as client:
            return client.read_resource(uri)

    def refresh_tools(self) -> None:
        """Lists the server's tools again. The model sees them from its next turn."""
        verbs().mcp(self, None).refresh_tools()


class McpTool(Base):
    __tablename__ = "mcp_tools"
    __table_args__ = (sa.UniqueConstraint("session_id", "name"),)

    id: Mapped[Id]
    session_id: Mapped[int] = owner("mcp_sessions")
    name: Mapped[str]
    """The name that the model sees, with the server's prefix."""
    remote_name: Mapped[str]
    description: Mapped[str]
    input_schema: Mapped[dict[str, Any]] = mapped_column(JSON)
    annotations: Mapped[dict[str, Any] | None] = mapped_column(JSON)

    session: Mapped[McpSession] = relationship(viewonly=True)
