"""What one process keeps for shared limits and providers' outages."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from threading import Event, Lock

import sqlalchemy as sa
from sqlalchemy.orm import Session


class ThrottlingState:
    def __init__(
        self, host: sa.Engine, side_engine: Callable[[], AbstractContextManager[sa.Engine]]
    ) -> None:
        self.troubled_providers: frozenset[str] = frozenset()
        """The keys of the providers whose last request has failed, as far as this process knows."""
        self.has_news = Event()
        """Set when a waitlist may need a check sooner than was planned."""
        self._host, self._side_engine = host, side_engine
        self._engine: sa.Engine | None = None
        self._lock = Lock()

    @contextmanager
    def transaction(self, *, autocommit: bool = False) -> Iterator[Session]:
        """A short one, on a connection outside the host's pool, which steps may have used up.

        Live text and OAuth tokens use that connection too.
        """
        with self._lock:
            if self._engine is None:
                resources = ExitStack()
                self._engine = resources.enter_context(self._side_engine())
                sa.event.listen(self._host, "engine_disposed", lambda _: self._close(resources))
            level = {"isolation_level": "AUTOCOMMIT" if autocommit else "READ COMMITTED"}
            with Session(self._engine, expire_on_commit=False) as session, session.begin():
                session.connection(execution_options=level)
                yield session

    def _close(self, resources: ExitStack) -> None:
        self._engine = None
        resources.close()
