"""Reads a loop's messages in the form that a model request takes."""

from collections import deque
from dataclasses import dataclass, replace
from itertools import count
from typing import Any, TypeAlias

import sqlalchemy as sa

from flask_solidloop.content import MAX_FILES_BYTES, Document, Image, attachments_of, text_of
from flask_solidloop.llm.chat import Call, ChatMessage, Citation, ProviderCall
from flask_solidloop.store.models import attachments
from flask_solidloop.store.queries import calls, messages
from flask_solidloop.store.queries.compiled import Compiled
from flask_solidloop.store.states import CallStatus, Role

FILE_LEFT_OUT = (
    "[A file was attached here. It is no longer shown, since one request takes only "
    f"{MAX_FILES_BYTES >> 20} MiB of files. Ask for it again if you need it.]"
)

FileKey: TypeAlias = tuple[str | None, ...]
"""A file's kind, digest, media type and name."""
Files: TypeAlias = dict[FileKey, Image | Document]


@dataclass(frozen=True, slots=True)
class Entry:
    position: int
    message: ChatMessage
    """It has only its text, until `with_files` adds the rest."""
    context_tokens: int
    """The size of the prompt with this reply, as the provider counted it. Zero if unknown."""
    parts: list[Any] | None = None
    """As they are stored, with a digest in the place of each file's bytes."""
    file_sizes: tuple[int, ...] = ()

    @property
    def size(self) -> int:
        """About how many bytes it takes in memory."""
        message = self.message
        texts = [text_of(message.content), message.reasoning, str(message.native or "")]
        texts += [str(self.parts or ""), *(call.arguments for call in message.tool_calls)]
        return 500 + sum(map(len, texts))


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
    digests = [digest for row in rows for digest in attachments.digests_in(row[3] or ())]
    sizes = attachments.sizes(connection, loop_id, digests) if digests else {}
    for position, role, text, parts, reasoning, native, ran, cited, tokens, *call, status in rows:
        message = ChatMessage(role.value, text, reasoning, native=native)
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
        file_sizes = tuple(sizes[digest] for digest in attachments.digests_in(parts or ()))
        entries.append(Entry(position, message, tokens, parts, file_sizes))
    return _within_file_limit(entries) if digests else entries


def file_parts(entries: list[Entry]) -> dict[FileKey, Any]:
    """The stored part of each file, once."""
    parts = (part for entry in entries for part in entry.parts or ())
    return {_key(part): part for part in parts if not isinstance(part, str)}


def read_files(connection: sa.Connection, loop_id: int, parts: dict[FileKey, Any]) -> Files:
    files = attachments_of(attachments.load(connection, loop_id, list(parts.values())))
    return dict(zip(parts, files, strict=True))


def with_files(entries: list[Entry], files: Files) -> list[Entry]:
    """The entries with the whole content of their messages."""

    def whole(entry: Entry, parts: list[Any]) -> Entry:
        content = [part if isinstance(part, str) else files[_key(part)] for part in parts]
        return replace(entry, message=replace(entry.message, content=content))

    return [whole(entry, entry.parts) if entry.parts else entry for entry in entries]


def _key(part: dict[str, Any]) -> FileKey:
    return tuple(part.values())


def _within_file_limit(entries: list[Entry]) -> list[Entry]:
    left_out, numbers = _how_many_to_leave_out([entry.file_sizes for entry in entries]), count()

    def with_notes(entry: Entry, parts: list[Any]) -> Entry:
        kept = [
            p if isinstance(p, str) or next(numbers) >= left_out else FILE_LEFT_OUT for p in parts
        ]
        gone = len(entry.file_sizes) - len(attachments.digests_in(kept))
        return replace(entry, parts=kept, file_sizes=entry.file_sizes[gone:])

    return [with_notes(e, e.parts) if left_out and e.parts else e for e in entries]


def _how_many_to_leave_out(sizes_by_message: list[tuple[int, ...]]) -> int:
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
