"""Turns a loop's progress into the updates that one viewer has not had yet."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from operator import attrgetter
from typing import Any
from zlib import crc32

from flask_solidloop.errors import did_you_mean
from flask_solidloop.llm.arguments import parse_arguments
from flask_solidloop.store.queries.progress import Cursor, Progress, Shown
from flask_solidloop.store.states import CallStatus, Role
from flask_solidloop.update import Update

TOPICS = ("text", "status", "reasoning", "tools", "user", "answers", "questions", "progress")

_EVENTS = {"reasoning": "reasoning", "content": "text"}


def topics(include: Iterable[str]) -> frozenset[str]:
    names = [include] if isinstance(include, str) else list(include)
    for name in names:
        if name not in TOPICS:
            raise ValueError(f"include= has no {name!r}. {did_you_mean(str(name), TOPICS)}")
    return frozenset(names)


class Viewer:
    """Its `cursor` moves before each update is yielded, so a stream may break off anywhere."""

    def __init__(self, loop_id: int, include: frozenset[str], cursor: Cursor | None = None) -> None:
        self.loop_id, self.include, self.cursor = loop_id, include, cursor or Cursor()
        self.is_at_rest = False
        self.is_behind = False
        """Its last read was of a page that could not hold all that is new."""
        self._status: dict[str, Any] = {}
        self._calls: dict[int, CallStatus] = {}
        self._reports: Sequence[Any] = ()

    def catch_up(self, progress: Progress | None) -> Iterator[Update]:
        """Yield what is new in `progress`, which is `None` for a loop that has been deleted."""
        if progress is None:
            self.is_at_rest, self.cursor = True, replace(self.cursor, revision=-1)
            yield from self._reset()
            return
        for message_id in progress.newly_hidden if self.include != {"status"} else ():
            yield Update("reset", {"message": message_id})
        surviving = (progress.draft_id, *(message.id for message in progress.messages))
        is_unread = progress.has_more_history and not progress.messages
        if self.cursor.message_id not in surviving and not is_unread:
            yield from self._reset()
        yield from self._history(progress)
        if progress.has_more_history:
            self.is_behind = True
            return
        before = self.cursor
        yield from self._draft(progress)
        self.is_behind = progress.has_more_text and self.cursor != before  # Or a chunk is lost.
        yield from self._new_reports(progress.reports)
        if progress.revision != self.cursor.revision:
            for call in progress.questions:
                yield Update("question", {"call": call.id, **call.question})
            yield from self._status_updates(progress)
            self.cursor = replace(self.cursor, revision=progress.revision)
        self.is_at_rest = progress.is_at_rest

    def _history(self, progress: Progress) -> Iterator[Update]:
        call_ids = {call.position: call.id for call in progress.calls}
        is_settled = True
        for row in sorted([*progress.messages, *progress.calls], key=attrgetter("position")):
            if row.position < progress.asked_at:
                yield from self._message(row)
                self.cursor = replace(
                    self.cursor, position=row.position + 1, asked_at=progress.asked_at
                )
                continue
            if row.position in call_ids:
                yield from self._call(row)
                is_settled = is_settled and not row.status.is_open
            else:
                yield from self._unsent_text(row)
                yield from self._message(row)
            if is_settled:
                self.cursor = Cursor(self.cursor.revision, row.position + 1)

    def _unsent_text(self, message: Any) -> Iterator[Update]:
        """A turn's last chunks are never published, and a middleware may have changed its text."""
        if message.role is not Role.ASSISTANT:
            return
        texts = {"reasoning": message.reasoning, "content": message.text}
        if not all(_begins(text, getattr(self.cursor, kind)) for kind, text in texts.items()):
            yield from self._reset()
        for kind, text in texts.items():
            yield from self._write(message.id, kind, text[getattr(self.cursor, kind).length :])

    def _draft(self, progress: Progress) -> Iterator[Update]:
        for (message_id, kind), chunks in groupby(
            progress.chunks, attrgetter("message_id", "kind")
        ):
            offset, fresh = getattr(self.cursor, kind).length, []
            for chunk in chunks:
                if chunk.start == offset:  # After a lost chunk, the final text fills the gap.
                    fresh.append(chunk.text)
                    offset += len(chunk.text)
            yield from self._write(message_id, kind, "".join(fresh))

    def _write(self, message_id: int, kind: str, text: str) -> Iterator[Update]:
        if text and _EVENTS[kind] in self.include:
            had: Shown = getattr(self.cursor, kind)
            has: Any = Shown(had.length + len(text), crc32(text.encode(), had.checksum))
            self.cursor = replace(self.cursor, message_id=message_id, **{kind: has})
            yield Update(_EVENTS[kind], {"message": message_id, "offset": had.length, "text": text})

    def _reset(self) -> Iterator[Update]:
        if message_id := self.cursor.message_id:
            self.cursor = Cursor(self.cursor.revision, self.cursor.position)
            yield Update("reset", {"message": message_id})

    def _message(self, message: Any) -> Iterator[Update]:
        wanted_by = {"user"} if message.role is Role.USER else {"text", "answers"}
        if message.text and self.include & wanted_by:
            said = {"message": message.id, "role": message.role.value, "text": message.text}
            yield Update("message", said)

    def _call(self, call: Any) -> Iterator[Update]:
        if self._calls.get(call.id) is not call.status:
            self._calls[call.id] = call.status
            arguments = call.edited_arguments
            if arguments is None:
                arguments = parse_arguments(call.raw_arguments) or {}
            which = {"call": call.id, "message": call.message_id, "name": call.name}
            state = {"status": call.status.value, "arguments": arguments, "result": call.result}
            yield Update("tool", which | state)

    def _new_reports(self, reports: Sequence[Any]) -> Iterator[Update]:
        earlier, self._reports = self._reports, reports
        for call_id, message, done, total in (each for each in reports if each not in earlier):
            report = {"call": call_id, "message": message, "done": done, "total": total}
            yield Update("progress", report)

    def _status_updates(self, progress: Progress) -> Iterator[Update]:
        waiting_for = progress.waiting_for and progress.waiting_for.value
        status = {"status": progress.status.value, "waiting_for": waiting_for}
        if "status" in self.include and status != self._status:
            self._status = status
            yield Update("status", dict(status))
        if "revision" in self.include:  # Only the admin can ask for it.
            yield Update("revision", {"revision": progress.revision})


def _begins(text: str, shown: Shown) -> bool:
    return len(text) >= shown.length and crc32(text[: shown.length].encode()) == shown.checksum
