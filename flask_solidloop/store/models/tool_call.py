"""A tool call: what the model asked for, and what became of it."""

from __future__ import annotations

from datetime import datetime
from typing import TYPE_CHECKING, Any
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.orm import Mapped, mapped_column, relationship

from flask_solidloop.content import Content
from flask_solidloop.llm.arguments import parse_arguments
from flask_solidloop.mcp.questions import Question
from flask_solidloop.store.models.base import (
    JSON,
    NOW,
    Base,
    Count,
    Flag,
    Id,
    Ref,
    Stamp,
    Work,
    one_of,
    owner,
    where_set,
)
from flask_solidloop.store.models.message import Message
from flask_solidloop.store.states import CallStatus
from flask_solidloop.store.verb_protocol import verbs

if TYPE_CHECKING:
    from flask_solidloop.store.models.loop import Loop


class ToolCall(Base, Work):
    """A model's call of a tool, with its status and result. Commit after calling its methods."""

    __tablename__ = "tool_calls"
    __table_args__ = (
        sa.CheckConstraint("(claim IS NULL) = (lease_until IS NULL)", name="claim_has_a_lease"),
        sa.CheckConstraint("(claim IS NOT NULL) = (status = 'running')", name="running_is_claimed"),
        sa.CheckConstraint(
            "(finished_at IS NOT NULL) = "
            "(status IN ('completed', 'failed', 'rejected', 'cancelled'))",
            name="result_means_finished",
        ),
        sa.UniqueConstraint("loop_id", "position"),
        sa.Index("tool_calls_by_message", "message_id"),
        sa.Index("tool_calls_by_name", "name", "id"),
        sa.Index("tool_calls_open", "loop_id", postgresql_where=sa.text("finished_at IS NULL")),
        sa.Index(
            "tool_calls_by_status",
            *("status", "id"),
            postgresql_where=sa.text("status <> 'completed'"),
        ),
        sa.Index("tool_calls_in_doubt", "loop_id", postgresql_where=sa.text("in_doubt")),
        where_set("tool_calls_by_due_at", "due_at"),
        where_set("tool_calls_by_decider", "decided_by"),
        where_set("tool_calls_by_answerer", "answered_by"),
    )

    id: Mapped[Id]
    loop_id: Mapped[int] = owner("loops")
    message_id: Mapped[int] = owner("messages")
    position: Mapped[Ref]
    """Kept for its result among the loop's messages, so that results keep the calls' order."""
    call_id: Mapped[str]
    """The provider's id for it."""
    name: Mapped[str]
    raw_arguments: Mapped[str]
    """The model's own text, which may not be JSON."""
    edited_arguments: Mapped[dict[str, Any] | None] = mapped_column(JSON)
    status: Mapped[CallStatus] = one_of(CallStatus, "status")
    idempotency_key: Mapped[UUID]
    attempts: Mapped[Count]
    duration: Mapped[float | None]
    error: Mapped[str | None]
    """For people, not for the model: a traceback, or what interrupted it."""
    approved: Mapped[Flag]
    decided_by: Mapped[str | None]
    decided_at: Mapped[datetime | None]
    answered_by: Mapped[str | None]
    """Who answered or declined its last question."""
    child_id: Mapped[Ref | None]
    """The loop that answers it, if the tool is an agent."""
    outside_result: Mapped[dict[str, Any] | None] = mapped_column(JSON)
    """The MCP result of a `complete` or `fail` that came too early or too late to close it."""
    preview: Mapped[str | None]
    """What the approver reads: the text of the tool's `preview`, or why an answer is held."""
    earlier_preview: Mapped[str | None]
    """The preview that was approved before this one replaced it."""
    is_answer: Mapped[Flag]
    """It calls no tool, and stands for the held answer in `message`."""
    created_at: Mapped[Stamp]
    started_at: Mapped[datetime | None]
    finished_at: Mapped[datetime | None]

    # The rest is the engine's, and explained in `CallRow`.
    _sequential: Mapped[Flag] = mapped_column("sequential")
    _exclusive: Mapped[Flag] = mapped_column("exclusive")
    _in_doubt: Mapped[Flag] = mapped_column("in_doubt")
    _lost_writes: Mapped[Flag] = mapped_column("lost_writes")
    _asks_person: Mapped[bool | None] = mapped_column("asks_person")
    _filled_arguments: Mapped[str | None] = mapped_column("filled_arguments")
    _failures: Mapped[Count] = mapped_column("failures")
    _reclaims: Mapped[Count] = mapped_column("reclaims")
    _not_before: Mapped[datetime | None] = mapped_column("not_before")
    _expires_at: Mapped[datetime | None] = mapped_column("expires_at")
    _has_key: Mapped[Flag] = mapped_column("has_key")
    _read_only: Mapped[Flag] = mapped_column("read_only")
    _question: Mapped[dict[str, Any] | None] = mapped_column("question", JSON)
    _answers: Mapped[list[Any] | None] = mapped_column("answers", JSON)
    _otherwise: Mapped[dict[str, Any] | None] = mapped_column("otherwise", JSON)
    _settlement: Mapped[dict[str, Any] | None] = mapped_column("settlement", JSON)

    loop: Mapped[Loop] = relationship(viewonly=True)
    message: Mapped[Message] = relationship(viewonly=True)
    result_message: Mapped[Message | None] = relationship(
        primaryjoin="and_(ToolCall.loop_id == foreign(Message.loop_id),"
        " ToolCall.position == foreign(Message.position))",
        viewonly=True,
    )

    @property
    def arguments(self) -> dict[str, Any]:
        """What the tool runs with: a person's edit, else the model's. Empty if not JSON.

        Once the call has waited for approval, the tool's defaults are written out in them.
        """
        if self._filled_arguments is None and self.edited_arguments is not None:
            return self.edited_arguments
        return parse_arguments(self._filled_arguments or self.raw_arguments) or {}

    @property
    def messages_since(self) -> list[Message]:
        """What the user has sent that the model has not read yet. Read it before you approve."""
        loop_ids, loop = [self.loop_id], self.loop
        while loop.parent:
            loop = loop.parent
            loop_ids.append(loop.id)
        unread = sa.select(Message).where(Message.loop_id.in_(loop_ids), Message.due_at <= NOW)
        return list(self._session.scalars(unread.order_by(Message.due_at, Message.id)))

    @property
    def question(self) -> Question | None:
        """What the tool has asked, while it waits for the answer."""
        return Question(**self._question) if self._question else None

    @property
    def result(self) -> Content | None:
        """What the model was told, whole. `None` while the call is open."""
        return self.result_message.content if self.result_message else None

    @property
    def is_error(self) -> bool:
        """Whether the call has closed as failed, rejected or cancelled."""
        return not self.status.is_open and self.status is not CallStatus.COMPLETED

    def approve(self, *, by: object = None, arguments: dict[str, Any] | None = None) -> None:
        """Let a call that awaits approval run.

        Args:
            by: Who decided: a row of yours, or a name. It is stored as `decided_by`.
            arguments: Run it with these instead. The model is told of the edit.
        """
        verbs().approve(self, by, arguments)

    def reject(self, reason: str, *, by: object = None) -> None:
        """Refuse a call that awaits approval.

        Args:
            reason: What the model is told.
            by: Who decided: a row of yours, or a name. It is stored as `decided_by`.
        """
        verbs().reject(self, reason, by)

    def answer(self, value: object, *, by: object = None) -> None:
        """Answer the call's `question`. Raises `ValueError` if that does not fit its schema.

        Args:
            value: What `ctx.ask` is to return, or its form in JSON.
            by: Who answered: a row of yours, or a name. It is stored as `answered_by`.
        """
        verbs().answer(self, value, by)

    def decline(self, *, by: object = None) -> None:
        """Leave the call's `question` unanswered, so that `ctx.ask` raises `Unanswered`.

        Args:
            by: Who declined: a row of yours, or a name. It is stored as `answered_by`.
        """
        verbs().decline(self, by)

    def complete(self, result: object, *, by: object = None) -> None:
        """Close a deferred or interrupted call with a result.

        Args:
            result: Anything that a tool might return.
            by: The person who decided, if one did. Leave it out in a webhook.
        """
        verbs().complete(self, result, by)

    def fail(self, reason: str, *, by: object = None) -> None:
        """Close a deferred or interrupted call with an error.

        Args:
            reason: What the model is told.
            by: The person who decided, if one did. Leave it out in a webhook.
        """
        verbs().fail(self, reason, by)

    def retry(self, *, by: object = None) -> None:
        """Run a deferred or interrupted call again, with the same idempotency key.

        Args:
            by: Who decided: a row of yours, or a name. It is stored as `decided_by`.
        """
        verbs().retry(self, by)
