"""Everything that we rely on in httpcore, the layer under httpx, is in this file.

tests/llm/test_httpcore_hooks.py fails when a release changes any of it.
"""

import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias, cast

import httpx

Read: TypeAlias = Callable[[int, float | None], bytes]
"""Reads from a connection, given the most bytes to return and a timeout in seconds."""


@contextmanager
def wrapping_reads(response: httpx.Response, wrap: Callable[[Read], Read]) -> Iterator[None]:
    """Read the rest of this response's body from the network through `wrap(read)`."""
    stream = response.extensions["network_stream"]
    wrapped = wrap(stream.read)
    stream.read = lambda max_bytes, timeout=None: wrapped(max_bytes, timeout)
    try:
        yield
    finally:
        del stream.read


def watch_sockets(request: httpx.Request, on_socket: Callable[[socket.socket], None]) -> None:
    """Call `on_socket` with each socket that the request is about to block on, if it connects."""
    latest: socket.socket | None = None
    duplicate: socket.socket | None = None

    def trace(event: str, info: dict[str, Any]) -> None:
        nonlocal latest, duplicate
        step = event.partition(".")[2]
        if step in ("connect_tcp.complete", "connect_unix_socket.complete", "start_tls.complete"):
            latest = info["return_value"].get_extra_info("socket")
            on_socket(cast(socket.socket, latest))
        if step == "start_tls.started" and latest is not None:
            # The handshake runs on a new socket object, which we see only afterwards.
            duplicate = socket.socket(fileno=socket.dup(latest.fileno()))
            on_socket(duplicate)
        elif step.startswith("start_tls.") and duplicate is not None:
            duplicate.close()

    request.extensions["trace"] = trace
