"""Streamable HTTP, as a client: a POST that is answered with JSON or with a stream of events."""

from __future__ import annotations

import os
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from functools import cache
from typing import Any

import httpx
from httpx_sse import EventSource, ServerSentEvent

from flask_solidloop.decompression import pieces_of
from flask_solidloop.mcp import headers, protocol, side_stream
from flask_solidloop.mcp.context import CallContext
from flask_solidloop.mcp.protocol import Json
from flask_solidloop.mcp.server_errors import (
    McpError,
    McpFault,
    McpInterrupted,
    McpTimeout,
    McpUnavailable,
)
from flask_solidloop.mcp.transport import (
    MAX_REPLY_BYTES,
    Channel,
    Exchange,
    answer_to,
    is_reply_to,
    too_large,
)
from flask_solidloop.redaction import Redactor
from flask_solidloop.retry_after import seconds_to_wait

_NOT_SENT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.PoolTimeout, httpx.ProxyError)
_NOT_PROCESSED = frozenset({425, 429})
# Like any 5xx, these may come from a gateway that has already forwarded the request.
_OUTCOME_UNKNOWN = frozenset({303, 408, 424, 460, 499})
_CONNECT_SECONDS = 10.0
_CANCEL_SECONDS = 2.0
_RESUME_SECONDS = 1.0
_MOST_REDIRECTS = 3
_EVENTS = "text/event-stream"


class Unauthorized(McpError):
    """A 401 or a 403."""

    challenge = ""
    """Its `WWW-Authenticate` header."""


class HttpChannel(Channel):
    def __init__(
        self,
        url: str,
        own: dict[str, str],
        initialize_params: Json | None,
        timeout: float,
        ctx: CallContext,
    ) -> None:
        self._url = httpx.URL(url)
        self._own_headers = own
        self.redactor = Redactor(url, own, settings=initialize_params)
        self._timeout = timeout
        self._ctx = ctx
        self._deadline = 0.0

    def send(self, exchange: Exchange) -> Any:
        record = exchange.record
        self._deadline = time.monotonic() + self._timeout
        received = bytearray()
        try:
            with self._side_stream(exchange):
                return self._post(exchange, received)
        except _NOT_SENT as error:
            raise McpUnavailable(f"It cannot be reached: {self._describe(error)}") from None
        except (httpx.TimeoutException, McpTimeout):
            self._cancel(exchange)
            raise McpTimeout(f"It did not answer within {self._timeout:g} s.") from None
        except httpx.HTTPError as error:
            raise McpInterrupted(f"The connection broke: {self._describe(error)}") from None
        finally:
            record.response = bytes(received)

    def _post(self, exchange: Exchange, received: bytearray) -> Any:
        message, record = exchange.message, exchange.record
        sent = self._headers(exchange)
        if exchange.protocol_version == protocol.MODERN_VERSION:
            sent |= headers.mirrored(message, exchange.input_schema)
        record.request_headers = self.redactor.headers(sent)
        with closing(self._open("POST", sent, record.request)) as response:
            record.status_code = response.status_code
            record.response_headers = self.redactor.headers(response.headers)
            exchange.session_id = exchange.session_id or response.headers.get(headers.SESSION)
            if response.is_success and "id" in message and _is_stream(response):
                return self._follow(response, exchange, received)
            body = b"".join(self._chunks(response, exchange, received))
        if not response.is_success:
            raise _refusal(response, self.redactor.error(body))
        return protocol.decode(body)

    def _follow(self, response: httpx.Response, exchange: Exchange, received: bytearray) -> Any:
        """Read events up to the reply. A legacy server may close the stream, to be polled."""
        last_id, pause = "", _RESUME_SECONDS
        while True:
            with closing(response), suppress(httpx.ReadError, httpx.RemoteProtocolError):
                for event in _events(self._chunks(response, exchange, received)):
                    last_id = event.id or last_id
                    pause = pause if event.retry is None else event.retry / 1000
                    data = protocol.decode(event.data)
                    for item in data if isinstance(data, list) else [data]:
                        if is_reply_to(exchange.message, item):
                            return item
                        self._hear(exchange, item)
            if not last_id or exchange.protocol_version == protocol.MODERN_VERSION:
                raise McpInterrupted("Its stream ended before the reply.")
            time.sleep(min(max(pause, 0.01), self._remaining()))
            response = self._resume(exchange, last_id)

    def _hear(self, exchange: Exchange, message: Any) -> None:
        if protocol.is_request(message) and (reply := answer_to(message, exchange.listener)):
            self._send_one_way(exchange, reply)

    def _side_stream(self, exchange: Exchange) -> AbstractContextManager[None]:
        def read(response: httpx.Response) -> None:
            for event in _events(self._chunks(response, exchange, bytearray())):
                self._hear(exchange, protocol.decode(event.data))

        if not (exchange.session_id and exchange.listener and exchange.listener.takes_requests):
            return nullcontext()
        return side_stream.listening(lambda: self._open("GET", self._headers(exchange)), read)

    def _resume(self, exchange: Exchange, last_id: str) -> httpx.Response:
        # The request has arrived, so no fault from here on may read as "never sent".
        with suppress(*_NOT_SENT, UnicodeError):
            response = self._open("GET", self._headers(exchange) | {"last-event-id": last_id})
            if response.is_success and _is_stream(response):
                return response
            response.close()
        raise McpInterrupted("Its stream ended before the reply, and could not be resumed.")

    def _chunks(
        self, response: httpx.Response, exchange: Exchange, received: bytearray
    ) -> Iterator[bytes]:
        for chunk in pieces_of(response):
            received += chunk
            if len(received) > MAX_REPLY_BYTES:
                received.clear()
                raise too_large()
            yield chunk
            self._remaining()
            if _is_stream(response) and self._ctx.cancelled:
                self._cancel(exchange)
                raise McpInterrupted("The call was cancelled.")

    def _open(self, method: str, sent: dict[str, str], body: bytes | None = None) -> httpx.Response:
        url = self._url
        for _ in range(_MOST_REDIRECTS):
            left = self._remaining()
            timeout = httpx.Timeout(left, connect=min(left, _CONNECT_SECONDS)).as_dict()
            # Built apart from the client, so that one principal's cookies never go with another.
            request = httpx.Request(
                method, url, headers=sent, content=body, extensions={"timeout": timeout}
            )
            response = thread_client().send(request, stream=True)
            target = response.next_request
            if (
                response.status_code not in (307, 308)
                or not target
                or _is_other_origin(url, target.url)
            ):
                break
            response.close()
            url = target.url
        return response

    def _headers(self, exchange: Exchange) -> dict[str, str]:
        sent = {
            "accept": f"application/json, {_EVENTS}",
            "accept-encoding": "identity",
            "content-type": "application/json",
        }
        if exchange.protocol_version:
            sent[headers.VERSION] = exchange.protocol_version
        if exchange.session_id:
            sent[headers.SESSION] = exchange.session_id
        return sent | self._own_headers

    def _send_one_way(self, exchange: Exchange, message: Json) -> None:
        with suppress(httpx.HTTPError, McpFault):
            self._open("POST", self._headers(exchange), protocol.encode(message)).close()

    def _cancel(self, exchange: Exchange) -> None:
        # To a modern server, the closed connection says as much.
        if exchange.protocol_version in protocol.LEGACY_VERSIONS and "id" in exchange.message:
            self._deadline = time.monotonic() + _CANCEL_SECONDS
            request_id = exchange.message["id"]
            self._send_one_way(
                exchange, protocol.notification("notifications/cancelled", requestId=request_id)
            )

    def _remaining(self) -> float:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise McpTimeout
        return left

    def _describe(self, error: Exception) -> str:
        return self.redactor.text(str(error) or type(error).__name__)


_AS_EVENTS = {"content-type": f"{_EVENTS}; charset=utf-8"}


def _events(chunks: Iterator[bytes]) -> Iterator[ServerSentEvent]:
    return EventSource(httpx.Response(200, headers=_AS_EVENTS, content=chunks)).iter_sse()


def _is_stream(response: httpx.Response) -> bool:
    return _EVENTS in response.headers.get("content-type", "").lower()


def _is_other_origin(origin: httpx.URL, target: httpx.URL) -> bool:
    """Whether a redirect leads to another origin, where the credentials must not follow."""
    return (origin.scheme, origin.netloc) != (target.scheme, target.netloc)


def _refusal(response: httpx.Response, body: bytes) -> McpFault:
    status, error = response.status_code, protocol.member(protocol.decode(body), "error")
    said = error.get("message") or " ".join(body[:300].decode(errors="replace").split())
    text = f"HTTP {status}: {said or response.reason_phrase}"
    if status in _NOT_PROCESSED or status in _OUTCOME_UNKNOWN or status >= 500:
        fault = McpUnavailable(text) if status in _NOT_PROCESSED else McpInterrupted(text)
        fault.retry_after = seconds_to_wait(response.headers.get("retry-after", ""))
        return fault
    if status in (401, 403):
        text += " (check its token=, oauth= and headers=)"
        refusal = Unauthorized(text, error.get("code"), error.get("data"), status)
        refusal.challenge = response.headers.get("www-authenticate", "")
        return refusal
    if response.is_redirect:
        text += " (give the URL that it redirects to)"
    return McpError(text, error.get("code"), error.get("data"), status)


class _ThreadClient:
    """One client for each thread: a shared one closes sockets that others are using."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.client = httpx.Client(verify=_tls())
        weakref.finalize(self, self.client.close)


_tls = cache(httpx.create_ssl_context)
_local = threading.local()


def thread_client() -> httpx.Client:
    held: _ThreadClient | None = getattr(_local, "held", None)
    if held is None or held.pid != os.getpid():
        held = _local.held = _ThreadClient()
    return held.client
