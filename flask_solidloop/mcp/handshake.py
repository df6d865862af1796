"""Finds which protocol a server speaks, and opens a session if that one has them.

"Modern" is MCP 2026-07-28, which has no sessions. "Legacy" is the revisions before it.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib import metadata
from typing import Any, TypeAlias

from flask_solidloop.content import storable, storable_json
from flask_solidloop.mcp import protocol
from flask_solidloop.mcp.configured_server import ConfiguredServer
from flask_solidloop.mcp.elicitation import CAPABILITY
from flask_solidloop.mcp.protocol import LEGACY_VERSIONS, MODERN_VERSION, Code, Json, member
from flask_solidloop.mcp.server_errors import McpError, McpInterrupted, McpUnavailable
from flask_solidloop.mcp.transport import SessionState

Send: TypeAlias = Callable[..., tuple[Json, str | None]]
"""Takes a message, a protocol version and a session id. Returns the result and the session id."""


def handshake(server: ConfiguredServer, send: Send, earlier: SessionState | None) -> SessionState:
    kind, era = server.kind, earlier and earlier.era
    # Only `initialize` can carry initialize_params, or reach a toolset's on_initialize.
    needs_initialize = kind == "in_process" or server.initialize_params
    # A legacy program may meet the probe with seconds of silence, at each start.
    skips_probe = needs_initialize or (kind, era) == ("stdio", "legacy")
    try:
        if not skips_probe and (state := _discover(send)):
            return state
    except McpUnavailable as outage:
        if not isinstance(outage.__cause__, McpInterrupted):
            raise
        # Some legacy servers, or their gateways, answer any unknown method with a 5xx.
        with suppress(McpError):
            return _initialize(server, send)
        raise
    try:
        return _initialize(server, send)
    except McpError as error:
        # Perhaps it is modern after all, and was too slow in starting to answer the probe.
        modern = error.code in (Code.UNSUPPORTED_VERSION, Code.METHOD_NOT_FOUND)
        if not modern or (state := _discover(send)) is None:
            raise
        return state


def _discover(send: Send, again: bool = True) -> SessionState | None:
    probe = protocol.request("server/discover", {"_meta": modern_meta()})
    try:
        result, _ = send(probe, MODERN_VERSION)
    except McpError as error:
        if error.status in (401, 403):
            raise
        supported = error.data.get("supported") if isinstance(error.data, dict) else None
        invited = error.code == Code.UNSUPPORTED_VERSION and _has_modern(supported)
        return _discover(send, again=False) if invited and again else None
    if not _has_modern(result.get("supportedVersions")):
        return None
    info = member(member(result, "_meta"), protocol.SERVER_INFO_KEY)
    return SessionState("modern", MODERN_VERSION, None, *_introduction(info, result))


def _initialize(server: ConfiguredServer, send: Send) -> SessionState:
    params = {
        "protocolVersion": LEGACY_VERSIONS[0],
        "capabilities": CAPABILITY if server.questions else {},
        "clientInfo": _client_info(),
    }
    message = protocol.request("initialize", params | (server.initialize_params or {}))
    result, session_id = send(message)
    version = result.get("protocolVersion")
    # The first version differs only in its HTTP transport, and many stdio servers stay on it.
    if version not in (*LEGACY_VERSIONS, "2024-11-05"):
        raise McpError(
            f"The MCP server {server.name!r} speaks version {version!r:.40} of the "
            f"protocol. We speak {', '.join([MODERN_VERSION, *LEGACY_VERSIONS])}."
        )
    if server.kind != "in_process":
        send(protocol.notification("notifications/initialized"), version, session_id)
    info = member(result, "serverInfo")
    return SessionState("legacy", version, session_id, *_introduction(info, result))


def _introduction(info: Json, result: Json) -> tuple[Json, Json, str | None]:
    instructions = result.get("instructions")
    return (
        storable_json(info),
        storable_json(member(result, "capabilities")),
        storable(instructions) if isinstance(instructions, str) else None,
    )


def _has_modern(versions: Any) -> bool:
    return isinstance(versions, list) and MODERN_VERSION in versions


def modern_meta(*, can_ask: bool = False) -> Json:
    return {
        protocol.VERSION_KEY: MODERN_VERSION,
        protocol.CAPABILITIES_KEY: CAPABILITY if can_ask else {},
        protocol.CLIENT_INFO_KEY: _client_info(),
    }


@cache
def _client_info() -> Json:
    try:
        version = metadata.version("flask-solidloop")
    except metadata.PackageNotFoundError:
        version = "0"
    return {"name": "flask-solidloop", "version": version}
