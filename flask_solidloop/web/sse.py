"""A loop's updates as server-sent events."""

import json
import re
import time
from collections.abc import Iterator
from contextlib import closing

from flask import Response, request

from flask_solidloop.engine.runtime import Runtime
from flask_solidloop.engine.streaming.follow import follow, read_updates
from flask_solidloop.engine.streaming.listener import Listener
from flask_solidloop.engine.streaming.viewer import Viewer
from flask_solidloop.store.queries.progress import Cursor, Shown
from flask_solidloop.update import Update

LONGEST_RESPONSE = 25.0
"""Then the browser asks again. So access is checked again, and a server can shut down in time."""

# How many milliseconds the browser waits before it asks again.
AT_ONCE, MID_TEXT, POLLING, AT_REST = 50, 200, 400, 2000

_CURSOR = re.compile(r"\d{1,18}(\.\d{1,18}){2}(\.\d{1,9}\.\d{1,10}){2}", re.ASCII)


def respond(
    runtime: Runtime, loop_id: int, include: frozenset[str], start: Cursor | None = None
) -> Response:
    """Return the streaming response. Its body runs after the request's context has ended."""
    viewer = Viewer(loop_id, include, _cursor(request.headers.get("Last-Event-ID", "")) or start)
    body = _body(runtime, viewer, may_hold_thread=bool(request.environ.get("wsgi.multithread")))
    headers = {"Cache-Control": "no-store, no-transform", "X-Accel-Buffering": "no"}
    return Response(body, mimetype="text/event-stream", headers=headers)


def _body(runtime: Runtime, viewer: Viewer, *, may_hold_thread: bool) -> Iterator[str]:
    slots, revision = Listener.of(runtime).stream_slots, viewer.cursor.revision
    if holds_thread := may_hold_thread and slots.acquire(blocking=False):
        deadline = time.monotonic() + LONGEST_RESPONSE
        try:
            with closing(follow(runtime, viewer)) as batches:
                for updates in batches:
                    yield _events(viewer, updates)
                    if time.monotonic() > deadline:
                        break
        finally:
            slots.release()
    else:
        yield _events(viewer, read_updates(runtime, viewer))

    if not viewer.is_at_rest:
        is_urgent = (
            viewer.cursor.message_id and not may_hold_thread
        )  # Past the cap, the server is busy.
        yield f"retry: {AT_ONCE if holds_thread else MID_TEXT if is_urgent else POLLING}\n\n"
        return
    # A browser that only asks whether the loop is still at rest has had its `end`.
    end = "event: end\ndata: {}\n" if viewer.cursor.revision != revision else ""
    yield f"retry: {AT_REST}\n{end}id: {_id(viewer.cursor)}\n\n"


def _events(viewer: Viewer, updates: Iterator[Update]) -> str:
    """Format updates as events. Never empty: only a write shows that the browser has gone."""
    events = [
        f"event: {update.event}\ndata: {json.dumps(update.data)}\nid: {_id(viewer.cursor)}\n\n"
        for update in updates
    ]
    return "".join(events) + (":\n\n" if viewer.is_at_rest else f"id: {_id(viewer.cursor)}\n\n")


def _id(cursor: Cursor) -> str:
    texts = (f"{shown.length}.{shown.checksum}" for shown in (cursor.content, cursor.reasoning))
    return f"{max(cursor.revision, 0)}.{cursor.position}.{cursor.message_id}.{'.'.join(texts)}"


def _cursor(event_id: str) -> Cursor | None:
    """Parse a Last-Event-ID. `None`, for an id that is not ours, starts the stream afresh."""
    if not _CURSOR.fullmatch(event_id):
        return None
    revision, position, message_id, *texts = map(int, event_id.split("."))
    return Cursor(revision, position, message_id, Shown(*texts[:2]), Shown(*texts[2:]))
