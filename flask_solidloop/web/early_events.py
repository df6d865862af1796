"""Lets a view send server-sent events before it returns, as a tool's progress has to.

The tool runs in the view, as any other does. A response that has sent nothing early is untouched.
"""

from collections.abc import Callable, Iterable
from threading import Lock
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from flask import Request

from flask_solidloop.web import wsgi_server

HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-store, no-transform",
    "X-Accel-Buffering": "no",
}
LONGEST_STALL = 5.0
_KEY = "solidloop.early_events"


def event(data: bytes) -> bytes:
    return b"event: message\ndata: %b\n\n" % data


class EarlyEvents:
    def __init__(self, environ: WSGIEnvironment, start_response: StartResponse) -> None:
        self._environ, self._start_response = environ, start_response
        self._write: Callable[[bytes], object] | None = None
        self._lock = Lock()
        self._is_broken = self._has_responded = False
        self.has_started = False
        self.unsent: list[bytes] = []
        """What a server with no `write`, such as an ASGI adapter, gets as the body."""

    @staticmethod
    def of(request: Request) -> "EarlyEvents | None":
        """`None` for a web page, which needs CORS headers that the host adds only afterwards."""
        return None if "Origin" in request.headers else request.environ.get(_KEY)

    def send_event(self, data: bytes) -> None:
        self.send(event(data))

    def send(self, chunk: bytes) -> bool:
        """Returns whether the client is still reading."""
        with self._lock:
            if self._is_broken or self._has_responded:
                return False
            if not self.has_started:
                self.has_started = True
                self._write = self._start_response("200 OK", list(HEADERS.items()))
            try:
                self._is_broken = wsgi_server.drop_if_stalled(self._environ, LONGEST_STALL)
                if not self._is_broken:
                    (self._write or self.unsent.append)(chunk)
            except Exception:  # Each server has its own for a client that has gone.
                self._is_broken = True
            return not self._is_broken

    def start_response(self, *arguments: Any, **options: Any) -> Callable[[bytes], object]:
        with self._lock:
            self._has_responded = True
        return len if self.has_started else self._start_response(*arguments, **options)


class AllowingEarlyEvents:
    """WSGI middleware, since Flask does not show a view the server's `start_response`."""

    def __init__(self, app: WSGIApplication) -> None:
        self.app = app

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        if "text/event-stream" not in environ.get("HTTP_ACCEPT", ""):
            return self.app(environ, start_response)
        events = environ[_KEY] = EarlyEvents(environ, start_response)
        try:
            body = self.app(environ, events.start_response)
        finally:
            del environ[_KEY]
        if not events.has_started:
            return body
        getattr(body, "close", tuple)()
        return events.unsent
