"""A loop: one conversation of an agent, with the verbs that change it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from datetime import datetime
from decimal import Decimal
from typing import Any, Generic, Self, cast

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import ARRAY
from sqlalchemy.orm import Mapped, mapped_column, relationship
from typing_extensions import TypeVar

from flask_solidloop.content import Content
from flask_solidloop.limits import Budget
from flask_solidloop.store import subjects
from flask_solidloop.store.models.base import (
    JSONB,
    About,
    Base,
    Count,
    Flag,
    Id,
    Metered,
    Ref,
    Seconds,
    Stamp,
    Work,
    one_of,
    owner,
    table_of,
    where_set,
)
from flask_solidloop.store.models.event import Event
from flask_solidloop.store.models.mcp import McpSession
from flask_solidloop.store.models.message import Message
from flask_solidloop.store.models.oauth import awaited_consent, link_to
from flask_solidloop.store.models.state_column import StateColumn
from flask_solidloop.store.models.tool_call import ToolCall
from flask_solidloop.store.states import CallStatus, LoopStatus, Reason, WaitingFor
from flask_solidloop.store.verb_protocol import When, verbs
from flask_solidloop.update import Update

Output = TypeVar("Output", default=Any)


class Loop(Base, About, Metered, Work, Generic[Output]):
    """One conversation of an agent, with its status, history and cost. `Agent.start` makes one.

    Every method that changes a loop joins the transaction of `db.session`, and you commit.
    """

    __tablename__ = "loops"
    # No index covers a column that a step changes, so that steps update the row in place.
    __table_args__ = (
        sa.CheckConstraint("(claim IS NULL) = (lease_until IS NULL)", name="claim_has_a_lease"),
        sa.CheckConstraint("claim IS NULL OR status = 'running'", name="claim_means_running"),
        sa.CheckConstraint("claim IS NULL OR open_calls = 0", name="turn_waits_for_calls"),
        sa.CheckConstraint(
            "(waiting_for IS NOT NULL) = (status = 'waiting')", name="waiting_says_for_what"
        ),
        sa.CheckConstraint(
            "(reason IS NOT NULL) = (status IN ('paused', 'failed'))", name="halted_says_why"
        ),
        sa.CheckConstraint(
            "open_calls = 0 OR status NOT IN ('completed', 'stopped')", name="done_has_no_calls"
        ),
        sa.CheckConstraint(
            "NOT frozen OR status NOT IN ('queued', 'running', 'waiting')", name="frozen_is_still"
        ),
        sa.Index(
            "loops_by_key",
            *("key", sa.text("coalesce(first_agent, agent)"), "subject_type", "subject_id"),
            unique=True,
            postgresql_where=sa.text("key IS NOT NULL"),
            postgresql_nulls_not_distinct=True,
        ),
        sa.Index("loops_by_status", "status", "id"),
        sa.Index("loops_by_agent", "agent", "id"),
        where_set("loops_by_subject", "subject_id", "subject_type", "id"),
        where_set("loops_by_tenant", "tenant", "id"),
        where_set("loops_by_parent", "parent_id"),
        where_set("loops_by_due_at", "due_at"),
        where_set("loops_by_finished_at", "finished_at"),
    )

    id: Mapped[Id]
    agent: Mapped[str]
    first_agent: Mapped[str | None]
    """The agent that it was started with, once it has been handed over to another."""
    tenant: Mapped[str | None]
    priority: Mapped[Count]
    title: Mapped[str | None]
    key: Mapped[str | None]
    state: Mapped[dict[str, Any]] = mapped_column(StateColumn, server_default="{}")
    """The host's own JSON. Change it with `update_state`."""
    status: Mapped[LoopStatus] = one_of(LoopStatus, "status")
    waiting_for: Mapped[WaitingFor | None] = one_of(WaitingFor, "waiting_for")
    reason: Mapped[Reason | None] = one_of(Reason, "reason")
    error: Mapped[str | None]
    frozen: Mapped[Flag]
    steps: Mapped[Count]
    model_seconds: Mapped[Seconds]
    tool_seconds: Mapped[Seconds]
    parent_id: Mapped[int | None] = owner("loops")
    forked_from_id: Mapped[Ref | None]
    created_at: Mapped[Stamp]
    updated_at: Mapped[Stamp]
    finished_at: Mapped[datetime | None]

    # The rest is the engine's, and explained in `LoopRow`.
    _revision: Mapped[Count] = mapped_column("revision")
    _ancestors: Mapped[list[int]] = mapped_column(
        "ancestors", ARRAY(sa.BigInteger), server_default="{}"
    )
    _needs_turn: Mapped[Flag] = mapped_column("needs_turn")
    _open_calls: Mapped[Count] = mapped_column("open_calls")
    _message_due_at: Mapped[datetime | None] = mapped_column("message_due_at")
    _next_position: Mapped[Count] = mapped_column("next_position")
    _draft_id: Mapped[Ref | None] = mapped_column("draft_id")
    _answer_id: Mapped[Ref | None] = mapped_column("answer_id")
    _recent_steps: Mapped[Count] = mapped_column("recent_steps")
    _failures: Mapped[Count] = mapped_column("failures")
    _invalid_answers: Mapped[Count] = mapped_column("misfits", key="invalid_answers")
    _reclaims: Mapped[Count] = mapped_column("reclaims")
    _not_before: Mapped[datetime | None] = mapped_column("not_before")
    _outage_since: Mapped[datetime | None] = mapped_column("outage_since")
    _unknown_since: Mapped[datetime | None] = mapped_column("unknown_since")
    _unpriced: Mapped[Flag] = mapped_column("unpriced")
    _spent_tokens: Mapped[Count] = mapped_column("spent_tokens")
    _spent_cost: Mapped[Decimal] = mapped_column("spent_cost", server_default="0")
    _spent_seconds: Mapped[Seconds] = mapped_column("spent_seconds")
    _budget: Mapped[dict[str, Any] | None] = mapped_column("budget", JSONB)
    _initialized_at: Mapped[datetime | None] = mapped_column("briefed_at", key="initialized_at")
    _system_prompt: Mapped[str | None] = mapped_column("system_prompt", deferred=True)
    _quirks: Mapped[list[str]] = mapped_column("quirks", ARRAY(sa.Text), server_default="{}")
    _last_request_id: Mapped[Ref | None] = mapped_column("last_request_id")
    _checkpoint_id: Mapped[Ref | None] = mapped_column("checkpoint_id")
    _history_from: Mapped[Count] = mapped_column("history_from")
    _overflow_tokens: Mapped[Ref | None] = mapped_column("overflow_tokens")  # Release 0.1 used it.
    _has_unknown_outcomes: Mapped[Flag] = mapped_column("has_unknown_outcomes")
    _subject_gone: Mapped[Flag] = mapped_column("subject_gone")
    _next_agent: Mapped[str | None] = mapped_column("next_agent")
    _owes_output: Mapped[Flag] = mapped_column("owes_output")
    _stopped_position: Mapped[Count] = mapped_column("stopped_position")
    _hid_in_revision: Mapped[Count] = mapped_column("hid_in_revision")
    _trace_parent: Mapped[str | None] = mapped_column("trace_parent")

    parent: Mapped[Loop | None] = relationship(remote_side="Loop.id", viewonly=True)
    children: Mapped[list[Loop]] = relationship(order_by="Loop.id", viewonly=True)
    messages: Mapped[list[Message]] = relationship(
        primaryjoin="and_(Loop.id == Message.loop_id, ~Message.hidden)",
        order_by=Message.position,
        viewonly=True,
    )
    pending_messages: Mapped[list[Message]] = relationship(
        primaryjoin="and_(Loop.id == Message.loop_id, Message.due_at.is_not(None))",
        order_by=(Message.due_at, Message.id),
        viewonly=True,
    )
    tool_calls: Mapped[list[ToolCall]] = relationship(order_by=ToolCall.position, viewonly=True)
    events: Mapped[list[Event]] = relationship(order_by=Event.id, viewonly=True)
    mcp_sessions: Mapped[list[McpSession]] = relationship(order_by=McpSession.id, viewonly=True)

    @classmethod
    def for_subject(cls, subject: object, *, children: bool = False) -> sa.Select[Any]:
        """Return a `select` of the loops about one of your rows, the newest first.

        Args:
            subject: The row. Loops of an earlier row with the same key are left out.
            children: Include the loops of sub-agents.
        """
        table, key = subjects.identify(subject)
        about = sa.select(cls).where(cls.subject_type == table, cls.subject_id == key)
        about = about.where(~cls._subject_gone).order_by(cls.id.desc())
        return about if children else about.where(cls.parent_id.is_(None))

    @property
    def subject(self) -> Any:
        """The row that it was started on, or `None` if there is none or it was deleted."""
        return None if self._subject_gone else super().subject

    @property
    def output(self) -> Output | None:
        """The final answer of a completed loop: text, or the agent's `output_type`."""
        if self.status is not LoopStatus.COMPLETED or self._answer_id is None:
            return None
        return cast("Output | None", verbs().output(self, self._answer_id))

    @property
    def limit(self) -> str | None:
        """The key of the `Limit` that it is waiting for."""
        if self.waiting_for is not WaitingFor.LIMIT:
            return None
        of_calls = sa.select(sa.func.min(table_of(ToolCall).c.waits_on)).where(
            ToolCall.loop_id == self.id
        )
        waitlist = self._waits_on or self._session.scalar(of_calls)
        return waitlist and waitlist.partition(" ")[2]

    @property
    def authorization_url(self) -> str | None:
        """Where to send the principal to connect the account that it, or a child, waits for."""
        if self.waiting_for is not WaitingFor.AUTHORIZATION:
            return None
        consent = awaited_consent(self._session, self.id)
        return link_to(consent.key) if consent else None

    @property
    def pending_approvals(self) -> list[ToolCall]:
        """The calls that wait for `approve` or `reject`, those of child loops too."""
        return self._family_calls(CallStatus.AWAITING_APPROVAL)

    @property
    def pending_questions(self) -> list[ToolCall]:
        """The calls that wait for `answer` or `decline`, those of child loops too."""
        return self._family_calls(CallStatus.AWAITING_ANSWER)

    def _family_calls(self, status: CallStatus) -> list[ToolCall]:
        family = sa.or_(Loop.id == self.id, Loop._ancestors.contains([self.id]))
        waiting = sa.select(ToolCall).where(ToolCall.status == status)
        return list(self._session.scalars(waiting.join(Loop).where(family).order_by(ToolCall.id)))

    def send(self, content: Content, *, key: str | None = None, at: When = None) -> Message:
        """Add a user message. It steers a live loop, reopens an ended one, and waits if paused.

        Args:
            content: Text, or a list of text, `Image` and `Document` parts.
            key: The same key returns the first message, and sends no other.
            at: When to deliver it: a `timedelta`, or a `datetime` with a time zone.
        """
        return verbs().send(self, content, key, at)

    def pause(self) -> None:
        """Cuts a model turn off. Running tools finish and are recorded; nothing new starts."""
        verbs().control(self, "pause")

    def resume(self, *, budget: Budget | None = None) -> None:
        """Continues a paused or failed loop. `budget` sets the parts that it names."""
        verbs().resume(self, budget)

    def stop(self) -> None:
        """Abandons the work in flight, that of children too, and withdraws pending messages."""
        verbs().control(self, "stop")

    def freeze(self) -> None:
        """Keep the loop as it is: until `unfreeze`, it takes no work or messages, nor is pruned."""
        verbs().control(self, "freeze")

    def unfreeze(self) -> None:
        """Undo `freeze`. A loop that was paused only by freezing goes on."""
        verbs().control(self, "unfreeze")

    def fork(self, message: Message) -> Loop[Output]:
        """Make a new, paused loop with the history up to `message`. No past tool runs again."""
        return verbs().fork(self, message)

    def rewind(self, message: Message, *, force: bool = False) -> None:
        """Hide `message` and all after it from the history. `resume` or `send` goes on from there.

        Args:
            message: One of the user's or the model's, in `messages`.
            force: Also pass calls that may have changed something. The model will not know of them.
        """
        verbs().rewind(self, message, force)

    def update_state(self, /, **values: Any) -> None:
        """Merges `values` into `state`, atomically."""
        verbs().update_state(self, values)

    def delete(self) -> None:
        """Stops the loop and removes it, with its children and all that they stored."""
        verbs().control(self, "delete")

    def wait(self, timeout: float | None = None) -> Self:
        """Block until the loop has ended, has paused or needs a person, and return it.

        Commit first. After `timeout` seconds it raises `TimeoutError`.
        """
        verbs().wait(self, timeout)
        return self

    def stream(self, *, include: Iterable[str] = ("text", "status")) -> Iterator[Update]:
        """Yield live updates until the loop has ended, has paused or needs a person.

        Args:
            include: Any of "text", "answers", "reasoning", "user", "tools", "questions",
                "progress" and "status".
        """
        return verbs().stream(self, (include,) if isinstance(include, str) else tuple(include))


def root_id_of(loop: Loop) -> int:
    """The id of the loop at the top of this one's family, which may be its own."""
    return (loop._ancestors or [loop.id])[0]
