"""A legacy session's own stream, on which many servers send the questions of a call."""

import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from threading import Event, Lock, Thread

import httpx

from flask_solidloop.mcp.server_errors import McpFault

_OPENING_SECONDS = 2.0
_TRIES = 3


@contextmanager
def listening(
    open_stream: Callable[[], httpx.Response], read: Callable[[httpx.Response], object]
) -> Iterator[None]:
    """Meanwhile, a thread reads the stream. A server need not offer one."""
    is_open, has_ended, lock = Event(), Event(), Lock()
    sockets: list[socket.socket] = []

    def listen() -> None:
        for _ in range(_TRIES):
            response = open_stream()
            try:
                # 409: it has yet to notice that the stream of the last call was closed.
                if response.status_code != 409:
                    with lock:
                        own = response.extensions["network_stream"].get_extra_info("socket")
                        if has_ended.is_set() or not response.is_success:
                            return
                        sockets.append(socket.fromfd(own.fileno(), own.family, own.type))
                    is_open.set()
                    read(response)
                    return
            finally:
                response.close()
            time.sleep(0.1)

    def run() -> None:
        with suppress(httpx.HTTPError, McpFault, OSError):
            listen()
        is_open.set()

    Thread(target=run, name="solidloop-mcp-stream", daemon=True).start()
    is_open.wait(_OPENING_SECONDS)
    try:
        yield
    finally:
        with lock:
            has_ended.set()
        for each in sockets:  # Only this ends a read that another thread is blocked in.
            with suppress(OSError), each:
                each.shutdown(socket.SHUT_RDWR)
