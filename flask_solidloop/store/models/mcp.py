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
    """A loop's connection to one entry of its agent's `mcps`.

    Its calls act as the loop's principal, join your transaction, and return MCP's own result. The
    model does not see them.
    """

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
        """Call one of the server's tools. No approval is asked.

        Args:
            name: The model's name for the tool, or the server's.
            arguments: The tool's arguments, as JSON.
            by: Who is asking, for the wire log: a row of yours, or a name.
        """
        return verbs().mcp(self, by).call_tool(name, arguments or {})

    def get_prompt(self, name: str, arguments: Json | None = None, *, by: object = None) -> Json:
        """Get the server's prompt `name` with `arguments`. `by` is who asks, for the log."""
        with verbs().mcp(self, by).client() as client:
            return client.get_prompt(name, arguments or {})

    def read_resource(self, uri: str, *, by: object = None) -> Json:
        """Read the server's resource at `uri`. `by` is who asks, for the log."""
        with verbs().mcp(self, by).client() as client:
            return client.read_resource(uri)

    def refresh_tools(self) -> None:
        """Lists the server's tools again. The model sees them from its next turn."""
        verbs().mcp(self, None).refresh_tools()


class McpTool(Base):
    """A tool that a loop's model is offered, as its server last listed it."""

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
