"""A connection to a provider that one exchange has to itself, and that any thread can cut.

One pool shared by hundreds of streaming threads closes sockets that are in use, and does not tell
which socket a request waits on. So each connection has a pool of its own, and idle ones are reused.
They send through httpx's transport, not its client, which logs URLs and shares cookies.
"""

from __future__ import annotations

import atexit
import os
import socket
import ssl
import threading
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from itertools import islice

import httpx

from flask_solidloop.llm.httpcore_hooks import Read, watch_sockets, wrapping_reads
from flask_solidloop.llm.pacing import pace

_MAX_IDLE = 64
_KEEPALIVE_SECONDS = 30
_LINGER_SECONDS = 0.2
_DROPPED = (httpx.RemoteProtocolError, httpx.ReadError, httpx.WriteError)

_idle: list[HttpConnection] = []
_idle_lock = threading.Lock()


class HttpConnection:
    def __init__(self, transport: httpx.BaseTransport, origin: str | None = None) -> None:
        """Without an `origin` the transport is the user's, and is neither kept nor closed."""
        self._transport = transport
        self._origin = origin
        self._socket: socket.socket | None = None
        self._connected = self._is_cut = False

    @classmethod
    def to(cls, url: httpx.URL) -> HttpConnection:
        origin = f"{url.scheme}://{url.netloc.decode()}"
        with _idle_lock:
            for position in reversed(range(len(_idle))):
                if _idle[position]._origin == origin:
                    return _idle.pop(position)
        limits = httpx.Limits(max_connections=1, keepalive_expiry=_KEEPALIVE_SECONDS)
        return cls(httpx.HTTPTransport(verify=_trust(), limits=limits, proxy=_proxy(url)), origin)

    def send(self, request: httpx.Request) -> httpx.Response:
        """Return once the response's headers are in."""
        watch_sockets(request, self._on_socket)
        if self._origin is None:
            # Only a new connection shows us its socket before the response begins.
            request.headers["connection"] = "close"
        reusing, self._connected = self._socket is not None, False
        try:
            return self._transport.handle_request(request)
        except _DROPPED:
            if not reusing or self._connected or self._is_cut:
                raise
        # The server closed an idle connection just as we took it.
        return self._transport.handle_request(request)

    def cut(self) -> None:
        """Wake whoever is blocked on this connection. Closing a socket would not."""
        self._is_cut = True
        if (connection := self._socket) is not None:
            # Not `SSLSocket.shutdown`, which takes the TLS state from under the blocked reader.
            with suppress(OSError):
                socket.socket.shutdown(connection, socket.SHUT_RDWR)

    @contextmanager
    def pacing(self, response: httpx.Response, has_begun: Callable[[], object]) -> Iterator[None]:
        """Read this stream in batches while the process is short of CPU."""
        if self._origin is None:
            yield
            return
        with pace.stream(has_begun) as paced, wrapping_reads(response, paced):
            yield

    def drain(self, response: httpx.Response, chunks: Iterator[bytes]) -> None:
        """Read past a stream's last event, so that the connection can be used again."""
        if self._origin is None or response.is_closed:
            return

        # A gateway may hold the stream open, and httpx fixes its timeout at the first read.
        def impatient(read: Read) -> Read:
            return lambda max_bytes, timeout: read(max_bytes, _LINGER_SECONDS)

        with wrapping_reads(response, impatient), suppress(httpx.HTTPError):
            list(islice(chunks, 4))

    def release(self) -> None:
        if self._origin is None:
            return
        if self._is_cut:
            self._transport.close()
            return
        with _idle_lock:
            _idle.append(self)
            if len(_idle) > _MAX_IDLE:
                _idle.pop(0)._transport.close()

    def _on_socket(self, opened: socket.socket) -> None:
        self._socket, self._connected = opened, True
        if self._is_cut:
            self.cut()


@cache
def _trust() -> ssl.SSLContext:
    """The TLS context that all connections share, since loading certificates takes up to 80 ms."""
    return httpx.create_ssl_context()


def _proxy(url: httpx.URL) -> str | None:
    proxies = urllib.request.getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or urllib.request.proxy_bypass(url.netloc.decode()):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


@atexit.register
def _close_idle() -> None:
    """Close idle connections at exit, and after a fork: a child must not use its parent's."""
    global _idle_lock
    _idle_lock = threading.Lock()
    while _idle:
        _idle.pop()._transport.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_idle)
