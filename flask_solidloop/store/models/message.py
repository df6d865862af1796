"""A message: what a user, the model or a tool said in a loop."""

from __future__ import annotations

from datetime import datetime
from typing import TYPE_CHECKING, Any

import sqlalchemy as sa
from sqlalchemy.orm import Mapped, mapped_column, relationship

from flask_solidloop.content import Content
from flask_solidloop.llm.chat import Citation, ProviderCall
from flask_solidloop.store.models import attachments
from flask_solidloop.store.models.base import (
    JSON,
    JSONB,
    Base,
    Flag,
    Id,
    Metered,
    Ref,
    Stamp,
    one_of,
    owner,
    where_set,
)
from flask_solidloop.store.states import MessageStatus, Role
from flask_solidloop.store.verb_protocol import verbs

if TYPE_CHECKING:
    from flask_solidloop.store.models.loop import Loop
    from flask_solidloop.store.models.tool_call import ToolCall


class Message(Base, Metered):
    """What a user, the model or a tool said in a loop. `loop.messages` has the history."""

    __tablename__ = "messages"
    __table_args__ = (
        sa.CheckConstraint("hidden OR status = 'completed'", name="visible_is_complete"),
        sa.CheckConstraint(
            "(position IS NULL) = (status IN ('pending', 'cancelled'))", name="delivered_is_placed"
        ),
        sa.CheckConstraint("(due_at IS NOT NULL) = (status = 'pending')", name="pending_is_due"),
        sa.UniqueConstraint("loop_id", "position"),
        where_set("messages_key", "key", "loop_id", unique=True),
        sa.Index("messages_pending", "loop_id", postgresql_where=sa.text("due_at IS NOT NULL")),
        sa.Index(
            "messages_by_status", "status", "id", postgresql_where=sa.text("status <> 'completed'")
        ),
    )

    id: Mapped[Id]
    loop_id: Mapped[int] = owner("loops")
    position: Mapped[Ref | None]
    """Its place in the loop, once it has one. Positions have gaps."""
    role: Mapped[Role] = one_of(Role, "role")
    status: Mapped[MessageStatus] = one_of(MessageStatus, "status")
    hidden: Mapped[Flag]
    """Not in the history, such as one that is undelivered, failed, rewound or a checkpoint."""
    is_checkpoint: Mapped[Flag]
    """A summary that stands, in prompts, for the messages that were compacted."""
    text: Mapped[str] = mapped_column(server_default="")
    """The text of `content`, without images and documents."""
    _parts: Mapped[list[Any] | None] = mapped_column("parts", JSON)
    reasoning: Mapped[str] = mapped_column(server_default="")
    _native: Mapped[dict[str, Any] | None] = mapped_column("native", JSON, deferred=True)
    _output: Mapped[Any | None] = mapped_column("output", JSON, deferred=True)
    _citations: Mapped[list[Any] | None] = mapped_column("citations", JSON)
    _provider_calls: Mapped[list[Any] | None] = mapped_column("provider_calls", JSON)
    is_estimate: Mapped[Flag]
    """Its tokens or its cost are our estimate: the turn was cut off, or the reply omits some."""
    model: Mapped[str | None]
    ttft: Mapped[float | None]
    tps: Mapped[float | None]
    duration: Mapped[float | None]
    error: Mapped[str | None]
    meta: Mapped[dict[str, Any]] = mapped_column(JSONB, server_default="{}")
    key: Mapped[str | None]
    due_at: Mapped[datetime | None]
    """When a pending message may be delivered."""
    created_at: Mapped[Stamp]
    _passed_check: Mapped[bool | None] = mapped_column("passed_check")
    """Whether `check_output` has passed its text. `None` if its agent has no such check."""
    _hidden_in_revision: Mapped[Ref | None] = mapped_column("hidden_in_revision")
    """The loop's revision that took it out of the history again."""

    loop: Mapped[Loop] = relationship(viewonly=True)
    tool_calls: Mapped[list[ToolCall]] = relationship(order_by="ToolCall.position", viewonly=True)

    @property
    def content(self) -> Content:
        """Text, or a list of text, `Image` and `Document` parts."""
        if self._parts is None:
            return self.text
        return attachments.load(self._session.connection(), self.loop_id, self._parts)

    @property
    def is_withheld(self) -> bool:
        """Whether it is not for the user's eyes, since `check_output` has not passed it."""
        return self._passed_check is False

    @property
    def citations(self) -> list[Citation]:
        """The sources that the model cited, in any dialect."""
        return [Citation(**each) for each in self._citations or ()]

    @property
    def provider_calls(self) -> list[ProviderCall]:
        """What the provider ran by itself in this turn, such as searches, and any unknown parts."""
        return [ProviderCall(**each) for each in self._provider_calls or ()]

    def cancel(self) -> bool:
        """Withdraws a message that was sent. `False` if it has been delivered already."""
        return verbs().cancel(self)
