"""Reads an HTTP request as MCP, and refuses one that breaks the transport's rules."""

from __future__ import annotations

from typing import Any

from flask import Request
from werkzeug.exceptions import ClientDisconnected, RequestEntityTooLarge, UnsupportedMediaType

from flask_solidloop import exact_json
from flask_solidloop.mcp import headers, methods, protocol
from flask_solidloop.mcp.protocol import Code, Json
from flask_solidloop.mcp.server_errors import McpError
from flask_solidloop.mcp.tool import Tool
from flask_solidloop.web.json_body import read_json_body

MAX_BODY_BYTES = 16 * 2**20
MAX_BATCH = 100
LONGEST_KEY = 255


def refusal(status: int, text: str, code: int = Code.INVALID_REQUEST) -> McpError:
    return McpError(text, code, status=status)


def read_body(request: Request) -> bytes:
    try:
        return read_json_body(request, MAX_BODY_BYTES)
    except ClientDisconnected:
        raise refusal(400, "The body ended early.", Code.PARSE_ERROR) from None
    except (RequestEntityTooLarge, UnsupportedMediaType) as error:
        raise refusal(error.code or 400, error.description) from None


def parse(body: bytes) -> Any:
    try:
        return exact_json.loads(body)
    except ValueError as error:
        raise refusal(400, f"The body cannot be read as JSON: {error}.", Code.PARSE_ERROR) from None


def is_modern(message: Json, request: Request) -> bool:
    """Whether the body or a header claims the sessionless protocol. Both are then required."""
    by_header = request.headers.get(headers.VERSION) == protocol.MODERN_VERSION
    return protocol.is_modern(message) or (by_header and message["method"] != "initialize")


def check_legacy_version(request: Request) -> None:
    version = request.headers.get(headers.VERSION)
    if version is not None and version not in protocol.LEGACY_VERSIONS:
        raise methods.unsupported_version(version)


def check_modern(message: Json, tool: Tool | None, request: Request) -> None:
    version = methods.claimed_version(message)
    if request.headers.get(headers.VERSION) != version:
        raise McpError(f"The {headers.VERSION} header differs from the body.", Code.HEADER_MISMATCH)
    headers.check_mirrored(message, tool.input_schema if tool else None, request.headers.get)
    methods.check_version(version)


def check_batch(batch: list[Any], version: str) -> None:
    if version != protocol.BATCHING_VERSION:
        raise refusal(400, f"Version {version} has no batches. Send one message in each request.")
    if not 0 < len(batch) <= MAX_BATCH:
        raise refusal(400, f"A batch holds from 1 to {MAX_BATCH} messages.")
    for message in batch:
        if not protocol.is_request(message) or message["method"] == "initialize":
            raise refusal(400, "A batch holds only requests, and initialize is sent alone.")
        idempotency_key(message)


def idempotency_key(message: Any) -> str | None:
    key = protocol.meta_of(message).get(protocol.IDEMPOTENCY_KEY)
    if key is None or (isinstance(key, str) and len(key) <= LONGEST_KEY and key.isprintable()):
        return key
    text = f"{protocol.IDEMPOTENCY_KEY} must be text of up to {LONGEST_KEY} characters."
    raise McpError(text, Code.INVALID_PARAMS)
