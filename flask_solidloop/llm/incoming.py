"""Reads a response's body, as events or in one piece, within the size limits."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

import httpx
from httpx_sse import EventSource

from flask_solidloop.decompression import pieces_of
from flask_solidloop.exact_json import parse_float
from flask_solidloop.llm.dialect import DONE, JSON, Dialect
from flask_solidloop.llm.dialects.cloud import CloudDialect
from flask_solidloop.llm.provider_errors import ProviderError, cut_off, reported_error, words_of

MAX_REPLY_BYTES = 16 * 2**20
"""Of a reply's text, of a body that is not streamed, and of any one event."""
MAX_STREAM_BYTES = 128 * 2**20
"""Of a stream, which wraps each token in a few hundred bytes."""

_EVENT_STREAM = {"content-type": "text/event-stream; charset=utf-8-sig"}
_BLANK = b" \t\r\n\xef\xbb\xbf"
_STREAM_START = re.compile(rb"data|event|id|retry|error|:")
_ERROR_FIELD = re.compile(rb"error:(.*)")
_parse = json.JSONDecoder(strict=False, parse_float=parse_float).decode


class ReplyTooLarge(ProviderError):
    def __init__(self, limit: int) -> None:
        super().__init__(
            f"The reply is over the limit of {limit >> 20} MiB. "
            "Cap the model's output in the provider's params, such as with max_tokens."
        )


class ResponseReader:
    def __init__(self, response: httpx.Response, dialect: Dialect | None = None) -> None:
        self.chunks = pieces_of(response)
        if isinstance(dialect, CloudDialect):
            self.chunks = dialect.unframe(response, self.chunks)
        self.kept = bytearray()
        """The body so far, up to `MAX_REPLY_BYTES`, for the wire log."""
        self._size = self._size_at_event = 0
        self._counted = self._count()

    def is_stream(self) -> bool:
        """Whether the body is events, judged by its first bytes, since servers mislabel it."""
        seen = 0
        for chunk in self._counted:
            seen += len(chunk if seen else chunk.lstrip(_BLANK))
            if seen >= len("event"):
                break
        return _STREAM_START.match(self.kept.lstrip(_BLANK)) is not None

    def text(self) -> str:
        for _ in self._counted:
            pass
        return self.kept.decode("utf-8-sig", "replace").strip()

    def document(self) -> JSON:
        text = self.text()
        try:
            return _checked(_parse(text))
        except ValueError:
            if not text or text.startswith("{"):
                raise cut_off() from None
        raise ProviderError(f"The answer is not JSON. Check base_url. It says: {words_of(text)}")

    def events(self) -> Iterator[JSON]:
        # The blank line ends a last event that the server left open.
        body = chain([bytes(self.kept)], self._counted, [b"\n\n"])
        source = EventSource(httpx.Response(200, headers=_EVENT_STREAM, content=body))
        for event in source.iter_sse():
            self._size_at_event = self._size
            data = event.data.strip()
            if data == "[DONE]":
                self._raise_error_field()
                yield DONE
            elif event.event == "error":
                raise reported_error(_lenient(data))
            elif data and event.event != "ping":
                try:
                    payload = _parse(data)
                except ValueError:
                    raise cut_off() from None
                yield _checked(payload)
        self._raise_error_field()

    def _count(self) -> Iterator[bytes]:
        for chunk in self.chunks:
            self._size += len(chunk)
            if self._size > MAX_STREAM_BYTES:
                raise ReplyTooLarge(MAX_STREAM_BYTES)
            if self._size - self._size_at_event > MAX_REPLY_BYTES:
                raise ReplyTooLarge(MAX_REPLY_BYTES)
            if self._size <= MAX_REPLY_BYTES:
                self.kept += chunk
            yield chunk

    def _raise_error_field(self) -> None:
        """llama.cpp's descendants report in an `error:` field, which SSE readers must skip."""
        if field := _ERROR_FIELD.match(self.kept, self.kept.find(b"\nerror:") + 1):
            raise reported_error(_lenient(field[1].decode(errors="replace").strip()))


def _checked(payload: Any) -> JSON:
    if not isinstance(payload, dict):
        raise TypeError("a JSON object was expected")
    if payload.get("error") or "error" in (payload.get("type"), payload.get("object")):
        raise reported_error(payload)
    return payload


def _lenient(text: str) -> Any:
    try:
        return _parse(text)
    except ValueError:
        return text
