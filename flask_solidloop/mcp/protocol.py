"""The protocol's versions, keys and codes, and its JSON-RPC envelopes."""

from __future__ import annotations

import json
import os
from enum import IntEnum
from typing import Any, TypeAlias

from flask_solidloop import exact_json

Json: TypeAlias = dict[str, Any]

# Newest first. A legacy client opens a session; a modern one says who it is in every request.
LEGACY_VERSIONS = ("2025-11-25", "2025-06-18", "2025-03-26")
MODERN_VERSION = "2026-07-28"
VERSIONS = (MODERN_VERSION, *LEGACY_VERSIONS)
BATCHING_VERSION = "2025-03-26"

VERSION_KEY = "io.modelcontextprotocol/protocolVersion"
CAPABILITIES_KEY = "io.modelcontextprotocol/clientCapabilities"
CLIENT_INFO_KEY = "io.modelcontextprotocol/clientInfo"
SERVER_INFO_KEY = "io.modelcontextprotocol/serverInfo"
IDEMPOTENCY_KEY = "dev.solidloop/idempotencyKey"


class Code(IntEnum):
    PARSE_ERROR = -32700
    INVALID_REQUEST = -32600
    METHOD_NOT_FOUND = -32601
    INVALID_PARAMS = -32602
    INTERNAL_ERROR = -32603
    SERVER_ERROR = -32000
    RESOURCE_NOT_FOUND = -32002
    HEADER_MISMATCH = -32020
    MISSING_CAPABILITY = -32021
    UNSUPPORTED_VERSION = -32022


_ID_PREFIX = "sl-"


def encode(value: Any) -> bytes:
    return exact_json.dumps(value, separators=(",", ":")).encode(errors="replace")


def decode(text: str | bytes) -> Any:
    """A server's JSON, or `None` where it is none."""
    try:
        return json.loads(text, parse_float=exact_json.parse_float)
    except (ValueError, RecursionError):
        return None


def request(method: str, params: Json) -> Json:
    # Workers share a session, and servers route a reply by its id: a counter would cross them.
    return {
        "jsonrpc": "2.0",
        "id": _ID_PREFIX + os.urandom(12).hex(),
        "method": method,
        "params": params,
    }


def is_our_id(value: Any) -> bool:
    return isinstance(value, str) and value.startswith(_ID_PREFIX)


def notification(method: str, **params: Any) -> Json:
    return {"jsonrpc": "2.0", "method": method} | ({"params": params} if params else {})


def success(message: Json, result: Json) -> Json:
    return {"jsonrpc": "2.0", "id": message.get("id"), "result": result}


def failure(message: Any, code: int, text: str, data: Any = None) -> Json:
    error = {"code": int(code), "message": text} | ({} if data is None else {"data": data})
    known = isinstance(message, dict) and is_id(message.get("id"))
    return {"jsonrpc": "2.0", "id": message["id"] if known else None, "error": error}


def is_id(value: Any) -> bool:
    return type(value) in (str, int)


def is_request(message: Any) -> bool:
    """Whether it is a well-formed request, or a notification, which has no id."""
    return (
        isinstance(message, dict)
        and message.get("jsonrpc") == "2.0"
        and isinstance(message.get("method"), str)
        and is_id(message.get("id", 0))
        and isinstance(message.get("params"), dict | None)
    )


def is_reply_to_us(message: Any) -> bool:
    return isinstance(message, dict) and "method" not in message and is_our_id(message.get("id"))


def member(value: Any, key: str) -> Json:
    """The object under `key`, or an empty one where the other side sent anything else."""
    found = value.get(key) if isinstance(value, dict) else None
    return found if isinstance(found, dict) else {}


def meta_of(message: Any) -> Json:
    return member(member(message, "params"), "_meta")


def is_modern(message: Json) -> bool:
    return VERSION_KEY in meta_of(message) or message.get("method") == "server/discover"
