"""What a stream needs of the WSGI server, and WSGI does not say: its threads and its socket."""

import inspect
import os
import select
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from wsgiref.types import WSGIEnvironment

MANY = 10**6


def thread_count(environ: WSGIEnvironment) -> int | None:
    """How many requests this process can serve at once, if that can be told."""
    if not environ.get("wsgi.multithread"):
        return 1
    if environ.get("SERVER_SOFTWARE", "").startswith("Werkzeug"):
        return MANY  # It starts a thread for each request.
    if "gunicorn.socket" in environ and (worker := _gunicorn_worker()):
        has_threads = hasattr(worker, "tpool")
        return int(worker.cfg.threads if has_threads else worker.cfg.worker_connections)
    return None


def keep_alive() -> Callable[[], object]:
    """A function that keeps gunicorn from killing its sync worker for a long response."""
    worker = _gunicorn_worker()
    return worker.notify if worker else lambda: None


def _gunicorn_worker() -> Any:
    """Gunicorn shows its worker only to its own hooks, but it is among our callers."""
    frame = inspect.currentframe()
    while frame:
        is_gunicorns = frame.f_globals.get("__name__", "").startswith("gunicorn.workers.")
        if is_gunicorns and hasattr(worker := frame.f_locals.get("self"), "cfg"):
            return worker
        frame = frame.f_back
    return None


def drop_if_stalled(environ: WSGIEnvironment, seconds: float) -> bool:
    """Wait for room to write. If the client makes none in that time, end its connection."""
    client = environ.get("gunicorn.socket") or environ.get("werkzeug.socket")
    if client is None:
        return False
    poller = select.poll()
    poller.register(client, select.POLLOUT)
    if poller.poll(1000 * seconds):
        return False
    _shut_down(client, socket.SHUT_RDWR)
    return True


def skip_lingering_close(environ: WSGIEnvironment) -> None:
    """If no request can follow on this connection, end its reading side.

    Gunicorn would wait 2 s for the client to close it, in the thread that accepts all requests.
    """
    usual = "close" if environ.get("SERVER_PROTOCOL") == "HTTP/1.0" else ""
    is_last = "close" in environ.get("HTTP_CONNECTION", usual).lower()
    if is_last and (client := environ.get("gunicorn.socket")):
        _shut_down(client, socket.SHUT_RD)


def _shut_down(client: socket.socket, how: int) -> None:
    """Through a duplicate, since a TLS socket's own `shutdown` also turns its encryption off."""
    with suppress(OSError), socket.socket(fileno=os.dup(client.fileno())) as duplicate:
        duplicate.shutdown(how)
