"""Reads a loop's messages in the form that a model request takes."""

from dataclasses import dataclass

import sqlalchemy as sa

from flask_solidloop.content import attachments_of, text_of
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

    @property
    def size(self) -> int:
        """About how many bytes it takes in memory."""
        message = self.message
        files = sum(len(part.data) for part in attachments_of(message.content))
        texts = [text_of(message.content), message.reasoning, str(message.native or "")]
        return 500 + files + sum(map(len, texts + [call.arguments for call in message.tool_calls]))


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
    caller = 0  # The index of the assistant's message that the next results belong to.
    rows = _ENTRIES.run(connection, {"loop_id": loop_id, "start": start})
    for position, role, text, parts, reasoning, native, tokens, *call, status in rows:
        content = attachments.load(connection, loop_id, parts) if parts else text
        message = ChatMessage(role.value, content, reasoning, native=native)
        if role is Role.TOOL:
            message.answers = Call(*call)
            message.is_error = status is not CallStatus.COMPLETED
            entries[caller].message.tool_calls += (message.answers,)
        else:
            caller = len(entries)
        entries.append(Entry(position, message, tokens))
    return entries


def read_checkpoint(connection: sa.Connection, message_id: int) -> Entry:
    summary = sa.select(_message.position, _message.text).where(_message.id == message_id)
    position, text = connection.execute(summary).one()
    return Entry(position, ChatMessage("user", text), 0)
