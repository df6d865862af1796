"""A loop's updates as server-sent events."""

import json
import re
import time
from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import chain
from wsgiref.types import WSGIEnvironment

from flask import Response, request

from flask_solidloop.engine.runtime import Runtime
from flask_solidloop.engine.streaming.follow import follow, read_updates
from flask_solidloop.engine.streaming.viewer import Viewer
from flask_solidloop.store.queries.progress import LARGE_PAGE, SMALL_PAGE, Cursor, Shown
from flask_solidloop.update import Update
from flask_solidloop.web import wsgi_server
from flask_solidloop.web.viewer_limits import ViewerLimits

LONGEST_RESPONSE = 25.0
"""Then the browser asks again. So access is checked again, and a server can shut down in time."""
LONGEST_STALL = 5.0
"""A viewer that takes nothing for this many seconds loses its connection."""
_WRITE_BYTES = 16 * 2**10
_SLOW_POLL_SECONDS = 0.01
"""The CPU time that is booked for a viewer whom an overloaded process tells to come back."""

# How many milliseconds the browser waits before it asks again, unless many others are polling.
AT_ONCE, MID_TEXT, POLLING, AT_REST = 50, 200, 400, 2000

_CURSOR = re.compile(r"\d{1,18}(\.\d{1,18}){2}(\.\d{1,9}\.\d{1,10}){2}(\.\d{1,18})?", re.ASCII)


def respond(
    runtime: Runtime, loop_id: int, include: frozenset[str], start: Cursor | None = None
) -> Response:
    """Return the streaming response. Its body runs after the request's context has ended."""
    viewer = Viewer(loop_id, include, _cursor(request.headers.get("Last-Event-ID", "")) or start)
    limits = ViewerLimits.of(runtime, request.environ)
    return event_stream(_body(runtime, viewer, limits))


def event_stream(body: Generator[str, None, None]) -> Response:
    headers = {"Cache-Control": "no-store, no-transform", "X-Accel-Buffering": "no"}
    pieces = _while_read(body, request.environ)
    return Response(pieces, mimetype="text/event-stream", headers=headers)


def _while_read(body: Generator[str, None, None], environ: WSGIEnvironment) -> Iterator[str]:
    """Write in pieces, and only when there is room, since a server's write waits for ever."""
    with closing(body):
        for text in body:
            for start in range(0, len(text), _WRITE_BYTES):
                if wsgi_server.drop_if_stalled(environ, LONGEST_STALL):
                    return
                yield text[start : start + _WRITE_BYTES]
    wsgi_server.skip_lingering_close(environ)


def _body(runtime: Runtime, viewer: Viewer, limits: ViewerLimits) -> Generator[str, None, None]:
    revision, began, cpu_before = viewer.cursor.revision, time.monotonic(), time.thread_time()
    with limits.open_stream() as stays_open, closing(follow(runtime, viewer, SMALL_PAGE)) as pages:
        if not (limits.may_read() or stays_open):  # In this order, since asking refills the bucket.
            pause = max(POLLING, round(1000 * limits.poll_delay(_SLOW_POLL_SECONDS)))
            yield f"retry: {pause}\nid: {_id(viewer.cursor)}\n\n"
            return
        first = next(pages) if stays_open else read_updates(runtime, viewer, SMALL_PAGE)
        limits.count_read(time.monotonic() - began)
        for updates in chain([first], pages if stays_open else []):
            yield _events(viewer, updates)
            pause = AT_ONCE if stays_open else MID_TEXT if viewer.cursor.message_id else POLLING
            if viewer.is_behind:
                with limits.large_write() as has_slot:
                    if not has_slot:
                        pause = POLLING
                        break
                    yield _events(viewer, read_updates(runtime, viewer, LARGE_PAGE))
                    pause = AT_ONCE
            if time.monotonic() > began + LONGEST_RESPONSE:
                break

    delay = round(1000 * limits.poll_delay(0 if stays_open else time.thread_time() - cpu_before))
    if not viewer.is_at_rest:
        yield f"retry: {max(pause, delay)}\n\n"
        return
    # A browser that only asks whether the loop is still at rest has had its `end`.
    end = "event: end\ndata: {}\n" if viewer.cursor.revision != revision else ""
    yield f"retry: {max(AT_REST, delay)}\n{end}id: {_id(viewer.cursor)}\n\n"


def _events(viewer: Viewer, updates: Iterator[Update]) -> str:
    """Format updates as events. Never empty: only a write shows that the browser has gone."""
    events = [
        f"event: {update.event}\ndata: {json.dumps(update.data)}\nid: {_id(viewer.cursor)}\n\n"
        for update in updates
    ]
    return "".join(events) + (":\n\n" if viewer.is_at_rest else f"id: {_id(viewer.cursor)}\n\n")


def _id(cursor: Cursor) -> str:
    texts = (f"{shown.length}.{shown.checksum}" for shown in (cursor.content, cursor.reasoning))
    place = f"{max(cursor.revision, 0)}.{cursor.position}.{cursor.message_id}"
    return ".".join([place, *texts, *([str(cursor.asked_at)] if cursor.asked_at else [])])


def _cursor(event_id: str) -> Cursor | None:
    """Parse a Last-Event-ID. `None`, for an id that is not ours, starts the stream afresh."""
    if not _CURSOR.fullmatch(event_id):
        return None
    revision, position, message_id, *rest = map(int, event_id.split("."))
    return Cursor(revision, position, message_id, Shown(*rest[:2]), Shown(*rest[2:4]), *rest[4:])
