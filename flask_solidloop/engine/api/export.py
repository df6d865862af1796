"""The file that `flask solidloop export` writes and the test kit plays back."""

from __future__ import annotations

from typing import Annotated, Any, Literal

import sqlalchemy as sa
from pydantic import Base64Bytes, BaseModel, ConfigDict, Field
from sqlalchemy.orm import Session

from flask_solidloop.content import Content, Document, Image, Part
from flask_solidloop.engine.api.replay.stored import handed_to, is_broken_off
from flask_solidloop.llm.arguments import as_text
from flask_solidloop.store.models import Loop, Message, ToolCall
from flask_solidloop.store.queries import calls
from flask_solidloop.store.queries.messages import REFUSAL
from flask_solidloop.store.states import CallStatus, Role


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid")


class ExportedFile(_Strict):
    kind: Literal["image", "document"]
    media_type: str
    name: str | None = None
    base64: Base64Bytes

    def part(self) -> Part:
        if self.kind == "image":
            return Image(self.base64, self.media_type)
        return Document(self.base64, self.media_type, self.name)


ExportedContent = str | list[str | ExportedFile]


class ExportedCall(_Strict):
    name: str
    arguments: str
    """The model's own text."""
    status: CallStatus
    result: ExportedContent | None = None
    approved: bool = False
    edited_arguments: str | None = None
    answers: list[dict[str, Any]] = []
    """To its questions. Each has the `message`, and a `value` unless it went unanswered."""
    hands_over: bool = False
    child: Conversation | None = None


class UserMessage(_Strict):
    role: Literal["user"]
    content: ExportedContent


class AssistantMessage(_Strict):
    role: Literal["assistant"]
    text: str = ""
    reasoning: str = ""
    calls: list[ExportedCall] = []
    released: bool | None = None
    """What a person decided, if the answer was held."""
    tokens_prompt: Annotated[int, Field(ge=0)] = 0
    tokens_completion: Annotated[int, Field(ge=0)] = 0


class Conversation(_Strict):
    format: Literal[1]
    agent: str
    subject: str | None = None
    """As `customer:42`, for the reader. A test has rows of its own."""
    title: str | None = None
    tenant: str | None = None
    state: dict[str, Any] = {}
    status: str | None = None
    """With `error`, how it stood at the export. Both are for the reader."""
    error: str | None = None
    summary: str | None = None
    """The last one, if its history was compacted."""
    messages: list[Annotated[UserMessage | AssistantMessage, Field(discriminator="role")]]


def content_of(exported: ExportedContent) -> Content:
    if isinstance(exported, str):
        return exported
    return [part if isinstance(part, str) else part.part() for part in exported]


def is_turn(message: Message) -> bool:
    """Whether it takes the place of a reply. The answer to a refused message does not."""
    return message.role is Role.ASSISTANT and REFUSAL not in message.meta


def export(session: Session, loop: Loop) -> Conversation:
    """The history with its calls and children. It has no prompt, wire log or operator's name."""
    messages: list[UserMessage | AssistantMessage] = []
    for message, following in zip(loop.messages, [*loop.messages[1:], None], strict=False):
        if message.role is Role.USER and not message.meta.get("generated"):
            messages.append(UserMessage(role="user", content=_exported(message.content)))
        elif is_turn(message) and not is_broken_off(message, following):
            messages.append(_assistant(session, message))
    summaries = sa.select(Message.text).filter_by(loop_id=loop.id, is_checkpoint=True)
    return Conversation(
        format=1,
        agent=loop.first_agent or loop.agent,
        subject=loop.subject_id and f"{loop.subject_type}:{loop.subject_id}",
        title=loop.title,
        tenant=loop.tenant,
        state=dict(loop.state),
        status=loop.status,
        error=loop.error,
        summary=session.scalar(summaries.order_by(Message.position.desc()).limit(1)),
        messages=messages,
    )


def _assistant(session: Session, message: Message) -> AssistantMessage:
    return AssistantMessage(
        role="assistant",
        text=message.text,
        reasoning=message.reasoning,
        calls=[_call(session, call) for call in message.tool_calls if not call.is_answer],
        released=next((call.approved for call in message.tool_calls if call.is_answer), None),
        tokens_prompt=message.tokens_prompt,
        tokens_completion=message.tokens_completion,
    )


def _call(session: Session, call: ToolCall) -> ExportedCall:
    child = session.get(Loop, call.child_id) if call.child_id else None
    return ExportedCall(
        name=call.name,
        arguments=call.raw_arguments,
        status=call.status,
        result=None if call.result is None else _exported(call.result),
        approved=call.approved,
        edited_arguments=None if call.edited_arguments is None else as_text(call.arguments),
        answers=session.scalar(sa.select(calls.table.c.answers).filter_by(id=call.id)) or [],
        hands_over=bool(handed_to(call)),
        child=export(session, child) if child else None,
    )


def _exported(content: Content) -> ExportedContent:
    if isinstance(content, str):
        return content
    return [
        part
        if isinstance(part, str)
        else ExportedFile(
            kind="image" if isinstance(part, Image) else "document",
            media_type=part.media_type,
            name=getattr(part, "name", None),
            base64=part.base64.encode(),
        )
        for part in content
    ]
