"""Tells viewers what a process's turns have written, and which loops changed, in batches."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from threading import Event, Lock
from typing import TYPE_CHECKING

import sqlalchemy as sa

from flask_solidloop.engine.runtime import Runtime
from flask_solidloop.llm.pacing import pace
from flask_solidloop.store.queries import live

if TYPE_CHECKING:
    from flask_solidloop.engine.steps.turn.draft import Draft

logger = logging.getLogger("flask_solidloop")

INTERVAL = 0.1


class Publisher:
    """It does nothing until a thread calls `run`."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._drafts: set[Draft] = set()
        self._changed: set[int] = set()
        self._lock = Lock()
        self._has_news = Event()

    @contextmanager
    def showing(self, draft: Draft) -> Iterator[None]:
        self._drafts.add(draft)
        self._has_news.set()
        try:
            yield
        finally:
            self._drafts.discard(draft)

    def announce(self, loop_ids: Iterable[int]) -> None:
        with self._lock:
            self._changed.update(loop_ids)
        self._has_news.set()

    def run(self, stopped: Event) -> None:
        engine = self._runtime.side_engine()
        while not stopped.is_set():
            if self._drafts or self._has_news.wait(0.5):
                stopped.wait(max(INTERVAL, pace.pause() / 2))
                self._has_news.clear()
                try:
                    self._flush(engine)
                except sa.exc.SQLAlchemyError as error:
                    logger.debug("Live text has to wait: %s", error)
        engine.dispose()

    def _flush(self, engine: sa.Engine) -> None:
        with self._lock:
            changed, self._changed = self._changed, set()
        news = {draft: chunks for draft in list(self._drafts) if (chunks := draft.unshown())}
        if not news and not changed:
            return
        with engine.connect() as connection:
            if news:
                live.append(connection, [chunk for chunks in news.values() for chunk in chunks])
            for draft in news:
                draft.mark_shown()
            live.announce(connection, changed | {draft.loop_id for draft in news})
