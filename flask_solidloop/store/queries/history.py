"""Reads a loop's messages in the form that a model request takes."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import sqlalchemy as sa

from flask_solidloop.content import MAX_FILES_BYTES, Content, attachments_of, text_of
from flask_solidloop.llm.chat import Call, ChatMessage, Citation, ProviderCall
from flask_solidloop.store.models import attachments
from flask_solidloop.store.queries import calls, messages
from flask_solidloop.store.queries.compiled import Compiled
from flask_solidloop.store.states import CallStatus, Role

FILE_LEFT_OUT = (
    "[A file was attached here. It is no longer shown, since one request takes only "
    f"{MAX_FILES_BYTES >> 20} MiB of files. Ask for it again if you need it.]"
)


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
        # Each file is also kept in Base64, once it has been sent.
        files = sum(len(part.data) for part in attachments_of(message.content)) * 7 // 3
        texts = [text_of(message.content), message.reasoning, str(message.native or "")]
        return 500 + files + sum(map(len, texts + [call.arguments for call in message.tool_calls]))


_message, _call = messages.table.c, calls.table.c
_answers = (_call.loop_id == _message.loop_id) & (_call.position == _message.position)
_ENTRIES = Compiled(
    sa.select(
        *_message["position", "role", "text", "parts", "reasoning", "native"],
        *_message["provider_calls", "citations"],
        (_message.tokens_prompt + _message.tokens_completion).label("context_tokens"),
        *_call["call_id", "name", "raw_arguments", "status"],
    )
    # The bound is repeated because the planner does not carry an inequality across a join.
    .outerjoin(calls.table, _answers & (_call.position >= sa.bindparam("start")))
    .where(_message.loop_id == sa.bindparam("loop_id"), _message.position >= sa.bindparam("start"))
    .where(messages.IN_PROMPT)
    .order_by(_message.position)
)


def extended(
    connection: sa.Connection, loop_id: int, start: int, earlier: list[Entry]
) -> list[Entry]:
    """`earlier`, and the messages from position `start` on, with a note for each file left out.

    No call may be open: an assistant's calls come from the results.
    """
    entries = list(earlier)
    caller = 0  # The index of the assistant's message that the next results belong to.
    rows = _ENTRIES.run(connection, {"loop_id": loop_id, "start": start})
    stored_parts = [row[3] for row in rows if row[3]]
    contents = iter(_load_files(connection, loop_id, entries, stored_parts) if stored_parts else ())
    for position, role, text, parts, reasoning, native, ran, cited, tokens, *call, status in rows:
        content = next(contents) if parts else text
        message = ChatMessage(role.value, content, reasoning, native=native)
        if ran or cited:
            message.provider_calls = tuple(ProviderCall(**each) for each in ran or ())
            message.citations = tuple(Citation(**each) for each in cited or ())
            tokens = 0  # The provider's count adds up each request that it made for its tools.
        if role is Role.TOOL:
            message.answers = Call(*call)
            message.is_error = status is not CallStatus.COMPLETED
            entries[caller].message.tool_calls += (message.answers,)
        else:
            caller = len(entries)
        entries.append(Entry(position, message, tokens))
    return entries


def _load_files(
    connection: sa.Connection, loop_id: int, earlier: list[Entry], new: list[list[Any]]
) -> list[Content]:
    """The content of each `new` message. Files that must make room are replaced in `earlier`."""
    stored = attachments.sizes(
        connection, loop_id, (d for p in new for d in attachments.digests_in(p))
    )
    sizes = [[len(part.data) for part in attachments_of(e.message.content)] for e in earlier]
    sizes += ([stored[digest] for digest in attachments.digests_in(parts)] for parts in new)
    left_out, numbers = _how_many_to_leave_out(sizes), count()

    def with_notes(parts: Sequence[Any]) -> list[Any]:
        return [
            p if isinstance(p, str) or next(numbers) >= left_out else FILE_LEFT_OUT for p in parts
        ]

    for index, entry in enumerate(earlier):
        if left_out and sizes[index]:
            message = replace(entry.message, content=with_notes(entry.message.content))
            earlier[index] = replace(entry, message=message)
    return [attachments.load(connection, loop_id, with_notes(parts)) for parts in new]


def _how_many_to_leave_out(sizes_by_message: list[list[int]]) -> int:
    """At the limit the oldest files go, down to half of it, so a prompt's start seldom changes."""
    kept, total, left_out = deque[int](), 0, 0
    for sizes in sizes_by_message:
        kept += sizes
        total += sum(sizes)
        if total > MAX_FILES_BYTES:
            room = min(MAX_FILES_BYTES, max(MAX_FILES_BYTES // 2, sum(sizes)))
            while total > room:
                total -= kept.popleft()
                left_out += 1
    return left_out


def read_checkpoint(connection: sa.Connection, message_id: int) -> Entry:
    summary = sa.select(_message.position, _message.text).where(_message.id == message_id)
    position, text = connection.execute(summary).one()
    return Entry(position, ChatMessage("user", text), 0)
