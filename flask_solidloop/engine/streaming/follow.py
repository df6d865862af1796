"""Reads a loop for a viewer whenever it may have changed, until it is at rest."""

from collections.abc import Generator, Iterator

from flask_solidloop.engine.runtime import Runtime
from flask_solidloop.engine.streaming.listener import Listener, Subscription
from flask_solidloop.engine.streaming.viewer import Viewer
from flask_solidloop.store.queries import progress
from flask_solidloop.store.transactions import is_transient
from flask_solidloop.update import Update

LONGEST_SILENCE = 2.0
"""After this many seconds without a notification, a viewer reads anyway."""


def follow(
    runtime: Runtime, viewer: Viewer, page: int = progress.LARGE_PAGE
) -> Generator[Iterator[Update], None, None]:
    """Yield the updates of each read, which may be none. No connection is held in between."""
    with Listener.of(runtime).subscribe(viewer.loop_id) as subscription:
        seen = subscription.notifications
        # Not a shared read, which could be older than the caller's own commit.
        yield read_updates(runtime, viewer, page)
        while not viewer.is_at_rest:
            if viewer.is_behind:
                yield read_updates(runtime, viewer, page)
                continue
            subscription.wait(seen, LONGEST_SILENCE)
            seen = subscription.notifications
            yield read_updates(runtime, viewer, page, subscription)


def read_updates(
    runtime: Runtime, viewer: Viewer, page: int, shared: Subscription | None = None
) -> Iterator[Update]:
    """A page of what the viewer has not seen yet. Nothing, while the database is unavailable."""

    def read() -> progress.Progress | None:
        with Listener.of(runtime).read_slots, runtime.engine.connect() as connection:
            return progress.read(connection, viewer.loop_id, viewer.cursor, viewer.include, page)

    viewer.is_behind = False
    try:
        found = shared.read_once((viewer.cursor, viewer.include, page), read) if shared else read()
    except Exception as error:
        if is_transient(error):
            return iter(())
        raise
    return viewer.catch_up(found)
