"""Reads a loop's messages in the form that a model request takes."""

from dataclasses import dataclass

import sqlalchemy as sa

from flask_solidloop.llm.chat import Call, ChatMessage
from flask_solidloop.store.models import attachments
from flask_solidloop.store.queries import calls, messages
from flask_solidloop.store.queries.compiled import Compiled
from flask_solidloop.store.states import CallStatus, Role


@dataclass(frozen=True, slots=True)
class Entry:
    position: int
    message: ChatMessage
    context_tokens: int
    """The size of the prompt with this reply, as the provider counted it. Zero if unknown."""


_message, _call = messages.table.c, calls.table.c
_answers = (_call.loop_id == _message.loop_id) & (_call.position == _message.position)
_ENTRIES = Compiled(
    sa.select(
        *_message["position", "role", "text", "parts", "reasoning", "native"],
        (_message.tokens_prompt + _message.tokens_completion).label("context_tokens"),
        *_call["call_id", "name", "raw_arguments", "status"],
    )
    # The bound is repeated because the planner does not carry an inequality across a join.
    .outerjoin(calls.table, _answers & (_call.position >= sa.bindparam("start")))
    .where(_message.loop_id == sa.bindparam("loop_id"), _message.position >= sa.bindparam("start"))
    .where(~_message.hidden)
    .order_by(_message.position)
)


def read(connection: sa.Connection, loop_id: int, start: int) -> list[Entry]:
    """From position `start` on. No call may be open: an assistant's calls come from the results."""
    entries: list[Entry] = []
    rows = _ENTRIES.run(connection, {"loop_id": loop_id, "start": start})
    for position, role, text, parts, reasoning, native, tokens, *call, status in rows:
        content = attachments.load(connection, loop_id, parts) if parts else text
        message = ChatMessage(role.value, content, reasoning, native=native)
        if role is Role.TOOL:
            message.answers = Call(*call)
            message.is_error = status is not CallStatus.COMPLETED
            caller = next(e.message for e in reversed(entries) if e.message.role == "assistant")
            caller.tool_calls += (message.answers,)
        entries.append(Entry(position, message, tokens))
    return entries


def read_checkpoint(connection: sa.Connection, message_id: int) -> Entry:
    summary = sa.select(_message.position, _message.text).where(_message.id == message_id)
    position, text = connection.execute(summary).one()
    return Entry(position, ChatMessage("user", text), 0)
