"""`loop.stream()`: looks at a loop whenever it may have changed, until it is at rest."""

from collections.abc import Generator, Iterator
from functools import partial

from flask_solidloop.engine.api.waiting import end_transaction
from flask_solidloop.engine.runtime import Runtime
from flask_solidloop.engine.streaming.listener import Listener, Subscription
from flask_solidloop.engine.streaming.viewer import Update, Viewer, topics
from flask_solidloop.store.models import Loop
from flask_solidloop.store.queries import progress
from flask_solidloop.store.transactions import is_transient

LONGEST_SILENCE = 2.0
"""After this long without a notice, a viewer looks anyway."""


def stream(runtime: Runtime, loop: Loop, include: tuple[str, ...]) -> Iterator[Update]:
    viewer, session = Viewer(loop._id, topics(include)), runtime.db.session()
    end_transaction(runtime, loop, "stream")

    def updates() -> Iterator[Update]:
        for news in follow(runtime, viewer):
            yield from news
        if loop in session:
            session.expire(loop)

    return updates()


def follow(runtime: Runtime, viewer: Viewer) -> Generator[Iterator[Update], None, None]:
    """Yields the updates of each look, which may be none. No connection is held in between."""
    with Listener.of(runtime).room(viewer.loop_id) as room:
        heard = room.rings
        yield look(runtime, viewer)  # A shared read could be older than the caller's own commit.
        while not viewer.is_at_rest:
            room.wait(heard, LONGEST_SILENCE)
            heard = room.rings
            yield look(runtime, viewer, room)


def look(runtime: Runtime, viewer: Viewer, room: Subscription | None = None) -> Iterator[Update]:
    read = partial(_read, runtime, viewer)
    try:
        found = room.share((viewer.cursor, viewer.include), read) if room else read()
    except Exception as error:
        if is_transient(error):
            return iter(())
        raise
    return viewer.catch_up(found)


def _read(runtime: Runtime, viewer: Viewer) -> progress.Progress | None:
    with Listener.of(runtime).readers, runtime.engine.connect() as connection:
        return progress.read(connection, viewer.loop_id, viewer.cursor, viewer.include)
