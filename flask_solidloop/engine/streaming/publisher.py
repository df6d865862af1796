"""Tells viewers what a process's turns have written, and which loops have changed, in batches."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from threading import Event, Lock

import sqlalchemy as sa

from flask_solidloop.engine.runtime import Runtime
from flask_solidloop.engine.runtime.logs import logger
from flask_solidloop.llm.pacing import pace
from flask_solidloop.store.queries import live

INTERVAL = 0.1
"""The least seconds between two batches."""
LONGEST_CHUNK = 2000
"""In characters. A viewer reads whole chunks, and only so much at a time."""


@dataclass(eq=False, slots=True)
class LiveText:
    """The content or the reasoning of a reply. A turn appends to it while the publisher reads."""

    loop_id: int
    message_id: int
    kind: str
    pieces: list[str] = field(default_factory=list)
    sent_pieces: int = 0
    sent_length: int = 0


class Publisher:
    """It publishes nothing until a thread calls `run`."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._texts: set[LiveText] = set()
        self._changed_loop_ids: set[int] = set()
        self._reports: dict[int, live.Report] = {}
        self._lock = Lock()
        self._has_work = Event()

    @contextmanager
    def publishing(self, *texts: LiveText) -> Iterator[None]:
        """Inside the block, what is appended to these texts reaches viewers."""
        self._texts.update(texts)
        self._has_work.set()
        try:
            yield
        finally:
            self._texts.difference_update(texts)

    def announce(self, loop_ids: Iterable[int]) -> None:
        """Have the viewers of these loops read them again."""
        with self._lock:
            self._changed_loop_ids.update(loop_ids)
        self._has_work.set()

    def report(self, report: live.Report) -> None:
        """Show a call's progress, in place of any of its reports that has not gone out yet."""
        with self._lock:
            self._reports[report.call_id] = report
        self.announce(report.lineage)

    def run(self, stopped: Event) -> None:
        while not stopped.is_set():
            if self._texts or self._has_work.wait(0.5):
                stopped.wait(max(INTERVAL, pace.pause() / 2))
                self._has_work.clear()
                try:
                    self._flush()
                except sa.exc.SQLAlchemyError as error:
                    logger.debug("Live text has to wait: %s", error)

    def _flush(self) -> None:
        with self._lock:
            changed, self._changed_loop_ids = self._changed_loop_ids, set()
            reports, self._reports = self._reports, {}
        unsent = {
            text: new for text in list(self._texts) if (new := text.pieces[text.sent_pieces :])
        }
        if not (unsent or changed or reports):
            return
        joined = {text: "".join(new) for text, new in unsent.items()}
        chunks = [
            live.Chunk(
                text.message_id, text.kind, text.sent_length + at, new[at : at + LONGEST_CHUNK]
            )
            for text, new in joined.items()
            for at in range(0, len(new), LONGEST_CHUNK)
        ]
        with self._runtime.throttling.transaction(autocommit=True) as session:
            connection = session.connection()
            if reports:
                live.store_reports(connection, reports.values())
            if chunks:
                live.append(connection, chunks)
            live.announce(connection, changed | {text.loop_id for text in unsent})
        for text, new in unsent.items():
            text.sent_pieces += len(new)
            text.sent_length += len(joined[text])
