"""Caches what a process has read of a loop, so that the next turn reads only what is new.

The locked row says whether each part of a cached history still holds.
"""

from dataclasses import dataclass, field, replace
from datetime import datetime
from itertools import zip_longest
from threading import Lock

import sqlalchemy as sa
from pydantic_core import to_json

from flask_solidloop.store.queries import events, history, loops, sessions
from flask_solidloop.store.queries.batch import resolved
from flask_solidloop.store.queries.events import StoredRequest
from flask_solidloop.store.queries.history import Entry, Files
from flask_solidloop.store.queries.rows import LoopRow
from flask_solidloop.store.queries.sessions import SessionRow

MAX_BYTES = 128 * 2**20


@dataclass(slots=True)
class LoopHistory:
    """All that a request is built from: the system prompt, the tools and the messages."""

    initialized_at: datetime | None = None
    system_prompt: str | None = None
    sessions: list[SessionRow] = field(default_factory=list)

    hid_in_revision: int = 0
    was_handed_over: bool = False
    checkpoint_id: int | None = None
    checkpoint: Entry | None = None
    entries: list[Entry] = field(default_factory=list)
    """The messages that the checkpoint does not stand for."""
    files: Files = field(default_factory=dict)
    """Those that the last turn sent."""

    last_request: StoredRequest | None = None
    """The next request is logged as its difference from this one."""

    _tool_bytes: int = 0
    _entry_bytes: int = 0

    @property
    def size(self) -> int:
        """About how many bytes it holds."""
        request = len(self.last_request.body) if self.last_request else 0
        # Each file is also kept in Base64, once it has been sent.
        files = sum(len(file.data) for file in self.files.values()) * 7 // 3
        prompt = len(self.system_prompt or "")
        return self._tool_bytes + self._entry_bytes + request + files + prompt

    def set_sessions(self, rows: list[SessionRow]) -> None:
        self.sessions = rows
        self._tool_bytes = len(to_json([row.tools for row in rows]))

    def refresh_tools(self, connection: sa.Connection, loop: LoopRow) -> None:
        """Read the system prompt and the MCP sessions again, if they have changed."""
        if loop.initialized_at is None or loop.initialized_at != self.initialized_at:
            self.system_prompt = loops.system_prompt(connection, loop.id)
            self.set_sessions(sessions.read(connection, loop.id))
            self.initialized_at = loop.initialized_at

    def refresh_messages(self, connection: sa.Connection, loop: LoopRow) -> None:
        """Read what has been added to the history, and drop what a new checkpoint replaces."""
        self.was_handed_over = loop.first_agent is not None
        if loop.hid_in_revision != self.hid_in_revision:
            self.hid_in_revision, self.entries, self._entry_bytes = loop.hid_in_revision, [], 0
            self.checkpoint = self.checkpoint_id = None
        if loop.checkpoint_id is not None and loop.checkpoint_id != self.checkpoint_id:
            self.checkpoint = history.read_checkpoint(connection, loop.checkpoint_id)
            self.checkpoint_id = loop.checkpoint_id
            # The rest is read again, since files that had been left out may fit now.
            self.entries, self._entry_bytes = [], self.checkpoint.size
        earlier = self.entries
        start = earlier[-1].position + 1 if earlier else loop.history_from
        self.entries = history.extended(connection, loop.id, start, earlier)
        for old, new in zip_longest(earlier, self.entries):
            if new is not old:
                self._entry_bytes += new.size - (old.size if old else 0)

        if loop.last_request_id is None:
            self.last_request = None
        elif not self.last_request or resolved(self.last_request.event_id) != loop.last_request_id:
            self.last_request = events.read_request(connection, loop.last_request_id)


class HistoryCache:
    """The histories of the loops that were worked on last, up to `max_loops` and `MAX_BYTES`."""

    def __init__(self) -> None:
        self.max_loops = 32
        self.size = 0
        self._by_loop: dict[int, LoopHistory] = {}
        self._lock = Lock()

    def copy_of(self, loop_id: int) -> LoopHistory:
        """Return a copy, since what is read into it may yet be rolled back.

        It has no files, so that a step that does not send them keeps none in memory.
        """
        cached = self._by_loop.get(loop_id)
        return replace(cached, files={}) if cached else LoopHistory()

    def files_of(self, loop_id: int) -> Files:
        cached = self._by_loop.get(loop_id)
        return cached.files if cached else {}

    def put(self, loop_id: int, loop_history: LoopHistory) -> None:
        with self._lock:
            loop_history = replace(loop_history, files=loop_history.files or self.files_of(loop_id))
            self._drop(loop_id)
            if loop_history.size <= MAX_BYTES:
                self._by_loop[loop_id] = loop_history
                self.size += loop_history.size
            while len(self._by_loop) > self.max_loops or self.size > MAX_BYTES:
                self._drop(next(iter(self._by_loop)))

    def forget(self, loop_id: int) -> None:
        with self._lock:
            self._drop(loop_id)

    def _drop(self, loop_id: int) -> None:
        if dropped := self._by_loop.pop(loop_id, None):
            self.size -= dropped.size
