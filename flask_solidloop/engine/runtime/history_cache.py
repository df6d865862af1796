"""What a process remembers of a loop between steps, so that a turn reads only what is new.

It is a cache and nothing more: the locked row says whether each part of it still holds.
"""

from dataclasses import dataclass, field, replace
from datetime import datetime
from threading import Lock

import sqlalchemy as sa

from flask_solidloop.store.queries import events, history, loops, sessions
from flask_solidloop.store.queries.events import StoredRequest
from flask_solidloop.store.queries.history import Entry
from flask_solidloop.store.queries.loops import LoopRow
from flask_solidloop.store.queries.sessions import SessionRow


@dataclass(slots=True)
class LoopHistory:
    briefed_at: datetime | None = None
    system_prompt: str | None = None
    sessions: list[SessionRow] = field(default_factory=list)

    checkpoint_id: int | None = None
    checkpoint: Entry | None = None
    entries: list[Entry] = field(default_factory=list)
    """The history that the checkpoint does not stand for."""

    last_request: StoredRequest | None = None

    def read_briefing(self, connection: sa.Connection, loop: LoopRow) -> None:
        if loop.briefed_at is None or loop.briefed_at != self.briefed_at:
            self.system_prompt = loops.system_prompt(connection, loop.id)
            self.sessions = sessions.read(connection, loop.id)
            self.briefed_at = loop.briefed_at

    def read_history(self, connection: sa.Connection, loop: LoopRow) -> None:
        if loop.checkpoint_id is not None and loop.checkpoint_id != self.checkpoint_id:
            self.checkpoint = history.read_checkpoint(connection, loop.checkpoint_id)
            self.checkpoint_id = loop.checkpoint_id
            self.entries = [e for e in self.entries if e.position >= loop.history_from]
        start = self.entries[-1].position + 1 if self.entries else loop.history_from
        self.entries = self.entries + history.read(connection, loop.id, start)

        if loop.last_request_id is None:
            self.last_request = None
        elif self.last_request is None or self.last_request.event_id != loop.last_request_id:
            self.last_request = events.read_request(connection, loop.last_request_id)


class HistoryCache:
    """Those of the loops that were worked on last."""

    def __init__(self) -> None:
        self.capacity = 32
        self.quirks: frozenset[str] = frozenset()
        """What one loop learned of a model that holds for every loop."""
        self._by_loop: dict[int, LoopHistory] = {}
        self._lock = Lock()

    def copy_of(self, loop_id: int) -> LoopHistory:
        """A copy, since what is read into it may yet be rolled back."""
        known = self._by_loop.get(loop_id)
        return replace(known) if known else LoopHistory()

    def keep(self, loop_id: int, memory: LoopHistory) -> None:
        with self._lock:
            self._by_loop.pop(loop_id, None)
            self._by_loop[loop_id] = memory
            if len(self._by_loop) > self.capacity:
                del self._by_loop[next(iter(self._by_loop))]

    def forget(self, loop_id: int) -> None:
        with self._lock:
            self._by_loop.pop(loop_id, None)
