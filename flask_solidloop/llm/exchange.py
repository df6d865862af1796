"""One request to a model and its reply, with a redacted record of both."""

from __future__ import annotations

import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from typing import NoReturn

import httpx

from flask_solidloop.content import storable
from flask_solidloop.llm.chat import ModelRequest, Reply
from flask_solidloop.llm.dialect import JSON
from flask_solidloop.llm.dialects.cloud import CloudDialect
from flask_solidloop.llm.hosted_files import fetch_hosted_files
from flask_solidloop.llm.http_connection import HttpConnection
from flask_solidloop.llm.incoming import ReplyTooLarge, ResponseReader
from flask_solidloop.llm.outgoing import http_request, sign_in
from flask_solidloop.llm.provider import (
    Provider,
    address_of,
    is_local,
    key_of,
    names_dialect,
)
from flask_solidloop.llm.provider_errors import (
    Fault,
    ModelNotFound,
    ProviderError,
    discarded_reply,
    http_error,
    words_of,
)
from flask_solidloop.llm.responses_switch import ASKS_FOR_RESPONSES, switch_quirk, switched
from flask_solidloop.llm.text_forwarder import Listener, TextForwarder, check_size
from flask_solidloop.llm.translation import Translation
from flask_solidloop.llm.truncation import check_prompt_was_read
from flask_solidloop.redaction import Redactor, WireRecord, credentials_in

_MAX_WORDS_CHARS = 2000
_FAILURE_LOG_BYTES = 64 * 2**10
# The last two are what versions of OpenSSL say of a server that speaks plain HTTP.
_TLS_MISMATCH = re.compile(r"certificate.verify|wrong.version.number|record.layer.failure", re.I)
_WRONG_SHAPE = (LookupError, TypeError, AttributeError, ValueError, OverflowError, RecursionError)


class Exchange:
    """One request to a model. Call `open`, `read` and `close` on one thread, `abort` on any."""

    def __init__(
        self,
        provider: Provider,
        request: ModelRequest,
        transport: httpx.BaseTransport | None = None,
    ) -> None:
        self.record: WireRecord | None = None
        self.reply: Reply | None = None
        """As the provider sent it. After an error, it holds only the usage that is still billed."""
        self.error_type: str | None = None
        """The HTTP status of a refusal, or else the class of what was raised."""
        self._provider, self._request = switched(provider, request)
        self._is_switched = self._provider is not provider
        self._transport = transport or provider.transport
        self._is_scripted = transport is not None
        self._lock = threading.Lock()
        self._aborted = False
        self._connection: HttpConnection | None = None
        self._response: httpx.Response | None = None

    def open(self) -> None:
        """Send the request and wait for the response's headers."""
        provider = self._provider
        required = not (self._transport or self._request.headers)
        self._key = key_of(provider, required=required, is_scripted=self._is_scripted)
        self._prompt = Translation(provider, self._request)
        request = http_request(provider, self._prompt.request, self._key)
        if not self._is_scripted:
            sign_in(provider, request)
        self._sent, self._body_bytes = request, len(request.content)
        secrets = [self._key, *credentials_in(self._request.params)]
        self._redact = redact = Redactor(address_of(provider).geturl(), request.headers, *secrets)
        self.record = self._record = WireRecord(
            "POST",
            redact.url(str(request.url)),
            redact.body(request.content),
            redact.headers(request.headers),
        )
        self._sent_at = time.perf_counter()
        with self._reporting():
            connection = (
                HttpConnection(self._transport)
                if self._transport
                else HttpConnection.to(request.url)
            )
            with self._lock:
                self._connection = connection
            self._raise_if_aborted()
            self._response = response = connection.send(request)
            self._body = ResponseReader(response, provider.dialect)
            self._record.status_code = response.status_code
            self._record.response_headers = redact.headers(response.headers)
            if not response.is_success:
                self._raise_refusal(response)

    def read(self, on_text: Listener | None = None) -> Reply:
        """Read the reply, telling `on_text` of its content and reasoning as they arrive."""
        if self._connection is None or self._response is None:
            raise RuntimeError("The exchange is not open.")
        forwarder = TextForwarder(on_text)
        with self._reporting(), self._connection.pacing(self._response, lambda: forwarder.first_at):
            self._raise_if_aborted()
            try:
                reply, streamed = self._decode(forwarder)
                check_size(reply)
                self._prompt.receive(reply)
            except _WRONG_SHAPE as error:
                if error is forwarder.listener_error:
                    raise
                raise ProviderError(
                    f"The answer is not in the {self._provider.dialect.name!r} dialect "
                    f"({type(error).__name__}: {error}). Check dialect and base_url. It says: "
                    + words_of(self._body.kept[:20_000].decode(errors="replace"))
                ) from None
            if reply.usage and (is_local(self._provider) or b"fp_ollama" in self._body.kept):
                check_prompt_was_read(self._prompt.request, reply.usage)
        ended_at = time.perf_counter()
        first_at = forwarder.first_at or ended_at
        reply.ttft = first_at - self._sent_at
        writing = ended_at - (first_at if streamed and forwarder.pieces > 1 else self._sent_at)
        if reply.usage and writing > 0:
            reply.tps = reply.usage.completion / writing
        self._connection.drain(self._response, self._body.chunks)
        self.close()
        self.reply = copy(reply)
        fetch_hosted_files(reply, self._sent, self._transport)
        return reply

    def abort(self) -> None:
        """Make the blocked or next call raise a transient `ProviderError`."""
        with self._lock:
            self._aborted = True
            if self._connection is not None:
                self._connection.cut()

    def close(self) -> None:
        with self._lock:
            connection, self._connection = self._connection, None
        if connection is None:
            return
        if self._response is not None:
            self._response.close()
            self._record.response = self._redact.body(bytes(self._body.kept))
        self._record.duration = time.perf_counter() - self._sent_at
        connection.release()

    def _decode(self, forwarder: TextForwarder) -> tuple[Reply, bool]:
        if self._body.is_stream():
            return self._provider.dialect.decode_stream(self._events(), forwarder), True
        reply = self._provider.dialect.decode(self._body.document())
        forwarder("reasoning", reply.reasoning)
        forwarder("content", reply.content)
        return reply, False

    def _events(self) -> Iterator[JSON]:
        for event in self._body.events():
            self._raise_if_aborted()
            yield event

    def _raise_if_aborted(self) -> None:
        if self._aborted:
            raise ProviderError("The request was aborted.", Fault.TRANSIENT)

    def _raise_refusal(self, response: httpx.Response) -> NoReturn:
        status = response.status_code
        try:
            text = self._body.text()
        except (httpx.HTTPError, ReplyTooLarge):
            # The status alone tells what to do next.
            text = self._body.kept[:20_000].decode(errors="replace")
        error = http_error(status, response.headers, text)
        words = self._redact.text(str(error))[:_MAX_WORDS_CHARS] or response.reason_phrase
        error.args = (f"HTTP {status}: {words}",)
        raise error

    def _learn_from(self, error: ProviderError) -> None:
        """Set `error.quirk`, or else add to its text what a person can do."""
        provider = self._provider
        wants_responses = provider.dialect.name == "openai" and ASKS_FOR_RESPONSES.search(
            str(error)
        )
        if wants_responses and not names_dialect(provider):
            error.quirk = switch_quirk(provider, self._request)
        elif wants_responses:
            error.args = (f"{error} (Leave dialect= out, or pass dialect='openai_responses'.)",)
        else:
            error.quirk = self._prompt.quirk_in(error, self._body_bytes)
            if advice := self._advice(error):
                error.args = (f"{error} ({advice})",)

    def _advice(self, error: ProviderError) -> str | None:
        where = f"the request went to {self._record.url}"
        if isinstance(error, ModelNotFound):
            return (
                f"{self._provider.model!r} is retired, misspelt or closed to this key. Give its "
                f"Provider a current model, then resume() the loop. Check base_url too: {where}"
            )
        is_signed_in = "authorization" in self._record.request_headers and not self._key
        if error.status in (401, 403):
            if is_signed_in and isinstance(self._provider.dialect, CloudDialect):
                return "Check that the cloud's credentials are current, and may use this model."
            return "Check the key." if self._key else "No key was sent: pass api_key=."
        if error.status in (404, 405) and self._is_switched:
            return (
                "The model asked for the Responses API. If this gateway has none, pass "
                f"params={{'reasoning_effort': 'none'}}: {where}"
            )
        if error.status in (404, 405):
            return f"Check the model's name and base_url: {where}"
        if self._response is not None and self._response.has_redirect_location:
            moved_to = self._redact.url(self._response.headers["location"])
            return f"Redirects are not followed. Correct base_url: it leads to {moved_to}"
        return None

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        """Close on any failure, and raise a provider's failure as a redacted `ProviderError`."""
        try:
            yield
        except (ProviderError, httpx.HTTPError) as cause:
            self.close()
            error = self._explain(cause)
            error.status = self._record.status_code
            is_refusal = (error.status or 0) >= 300
            self.reply = Reply(usage=discarded_reply(error).usage)
            self.error_type = str(error.status) if is_refusal else type(cause).__name__
            self._learn_from(error)
            error.args = (storable(self._redact.text(str(error))[: 2 * _MAX_WORDS_CHARS]),)
            self._record.error = str(error)
            if isinstance(error, ReplyTooLarge) or is_refusal:
                self._record.response = self._record.response[:_FAILURE_LOG_BYTES]
            raise error from None
        except BaseException as error:
            self.close()
            self._record.error = self.error_type = type(error).__name__
            raise

    def _explain(self, cause: ProviderError | httpx.HTTPError) -> ProviderError:
        if self._aborted:
            return ProviderError("The request was aborted.", Fault.TRANSIENT)
        if isinstance(cause, ProviderError):
            return cause
        url = self._record.url
        if isinstance(cause, httpx.ReadTimeout):
            words = f"{url} sent nothing for {self._provider.read_timeout} s (read_timeout)."
        elif isinstance(cause, httpx.ConnectError | httpx.ConnectTimeout):
            words = f"Cannot connect to {url}: {cause}. Check base_url, and that the server runs."
        else:
            words = f"The connection to {url} failed: {str(cause) or type(cause).__name__}"
        lasting = isinstance(cause, httpx.LocalProtocolError) or (
            isinstance(cause, httpx.ConnectError) and _TLS_MISMATCH.search(words)
        )
        return ProviderError(words, Fault.PERMANENT if lasting else Fault.TRANSIENT)
