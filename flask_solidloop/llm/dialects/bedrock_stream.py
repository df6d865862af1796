"""Rewrites AWS's binary event stream as server-sent events, which we can read, log and redact."""

from __future__ import annotations

import json
import struct
from base64 import b64decode
from collections.abc import Iterator
from itertools import chain

import httpx

from flask_solidloop.llm.dialects.cloud import import_extra
from flask_solidloop.llm.provider_errors import words_of

# AWS's other exceptions in a stream are faults of the server, as an error with no status is.
_STATUSES = {"validationexception": 400, "throttlingexception": 429}


def as_server_sent_events(response: httpx.Response, chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Yield one event for each frame. A body that is not in frames passes unchanged."""
    first = next(filter(None, chunks), b"")
    chunks = chain([first], chunks)
    # A gateway may mislabel the body. A frame starts with its length, whose first byte is 0.
    if not (first.startswith(b"\0") or "vnd.amazon" in response.headers.get("content-type", "")):
        yield from chunks
        return
    eventstream = import_extra("botocore.eventstream", "bedrock")
    frames = eventstream.EventStreamBuffer()
    for chunk in chunks:
        frames.add_data(chunk)
        try:
            for frame in frames:
                yield _event(frame.headers, frame.payload)
        except (eventstream.ParserError, struct.error, LookupError, TypeError, ValueError) as error:
            words = f"its event stream is damaged ({type(error).__name__})"
            raise httpx.DecodingError(words) from None


def _event(headers: dict[str, str], payload: bytes) -> bytes:
    if headers.get(":message-type") in ("exception", "error"):
        kind = str(headers.get(":exception-type") or headers.get(":error-code"))
        words = headers.get(":error-message") or words_of(payload.decode(errors="replace"))
        status = _STATUSES.get(kind.lower(), 500)
        error = {"type": kind, "status_code": status, "message": f"{kind}: {words}"}
        return f"event: error\ndata: {json.dumps({'error': error})}\n\n".encode()
    if headers.get(":event-type") != "chunk":
        return b": a frame of an unknown kind\n\n"
    lines = b64decode(json.loads(payload)["bytes"]).splitlines()
    return b"data: " + b"\ndata: ".join(lines) + b"\n\n"
