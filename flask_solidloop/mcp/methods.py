"""What a toolset answers to each method of the protocol, in both eras."""

from __future__ import annotations

import logging
from asyncio import CancelledError
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from werkzeug.exceptions import HTTPException

from flask_solidloop.errors import ToolError
from flask_solidloop.mcp import protocol
from flask_solidloop.mcp.context import CallContext
from flask_solidloop.mcp.protocol import Code, Json
from flask_solidloop.mcp.results import as_text, error_result
from flask_solidloop.mcp.serialization import UnsendableResult
from flask_solidloop.mcp.server_errors import McpError
from flask_solidloop.mcp.tool import Tool

if TYPE_CHECKING:
    from flask_solidloop.mcp.toolset import BaseToolset

logger = logging.getLogger("flask_solidloop")

# Not BaseException: that is how a loop parks a deferred call.
FAILURES = (Exception, SystemExit, CancelledError)


def dispatch(toolset: BaseToolset, message: Any, ctx: CallContext) -> Json | None:
    if not protocol.is_request(message):
        return toolset.error(message, Code.INVALID_REQUEST, "This is not a JSON-RPC 2.0 request.")
    if "id" not in message:
        return None
    try:
        modern = protocol.is_modern(message)
        if modern:
            check_version(claimed_version(message))
        answer = (_MODERN if modern else _LEGACY).get(message["method"])
        if answer is None:
            raise McpError(f"There is no method {message['method']!r:.80}.", Code.METHOD_NOT_FOUND)
        return toolset.result(message, answer(toolset, message.get("params") or {}, ctx))
    except McpError as error:
        return toolset.error(message, error.code or Code.INTERNAL_ERROR, str(error), error.data)
    except FAILURES as error:
        text = failed(message["method"], error, ctx)
        code = Code.INVALID_PARAMS if isinstance(ctx._failure, ToolError) else Code.INTERNAL_ERROR
        return toolset.error(message, code, text)


def failed(name: str, error: BaseException, ctx: CallContext) -> str:
    """Keep an exception for the log, and tell the caller only its class: its text may be secret."""
    if isinstance(error, HTTPException) and 400 <= (error.code or 0) < 500:
        # Werkzeug's own descriptions speak of URLs and browsers.
        is_own = "description" in vars(error) or not type(error).__module__.startswith("werkzeug")
        error = ToolError(
            as_text(error.description if is_own and error.description else error.name)
        )
    ctx._failure = error
    if isinstance(error, ToolError):
        return str(error)
    logger.error("%.80r failed", name, exc_info=error)
    if isinstance(error, UnsendableResult):
        return f"{name:.128} ran, but its result is lost. {error}"
    return f"{name:.128} failed with {type(error).__name__}."


def failure_reply(toolset: BaseToolset, message: Json, error: Exception, ctx: CallContext) -> Json:
    """For an exception from around the tool: an overridden `deliver`, or the commit."""
    if message["method"] != "tools/call":
        return toolset.error(message, Code.INTERNAL_ERROR, failed(message["method"], error, ctx))
    name = str(protocol.member(message, "params").get("name"))
    return toolset.result(message, error_result(failed(name, error, ctx)))


def claimed_version(message: Json) -> str:
    meta = protocol.meta_of(message)
    version = meta.get(protocol.VERSION_KEY)
    if not isinstance(version, str) or not isinstance(meta.get(protocol.CAPABILITIES_KEY), dict):
        raise McpError(
            f"params._meta must hold {protocol.VERSION_KEY} and {protocol.CAPABILITIES_KEY}.",
            Code.INVALID_PARAMS,
        )
    return version


def check_version(version: str) -> None:
    if version != protocol.MODERN_VERSION:
        raise unsupported_version(version)


def unsupported_version(version: str) -> McpError:
    text = (
        f"Unsupported protocol version. Send {protocol.MODERN_VERSION} in params._meta, or open a "
        f"session of {', '.join(protocol.LEGACY_VERSIONS)} with initialize."
    )
    data = {"supported": list(protocol.VERSIONS), "requested": version}
    return McpError(text, Code.UNSUPPORTED_VERSION, data)


def modern_result(toolset: BaseToolset, method: str, result: Json) -> Json:
    # A catalogue may differ by caller and by the moment, so nobody may share or keep one.
    cacheable = method.endswith(("/list", "/read", "/discover"))
    caching = {"ttlMs": 0, "cacheScope": "private"} if cacheable else {}
    meta = {protocol.SERVER_INFO_KEY: toolset._info, **result.get("_meta", {})}
    return {"resultType": "complete", **caching, **result, "_meta": meta}


def open_tool(toolset: BaseToolset, name: str, ctx: CallContext) -> Tool | None:
    tool = toolset.find_tool(name, ctx)
    return tool if tool is not None and _is_open(tool, toolset, ctx) else None


def _is_open(tool: Tool, toolset: BaseToolset, ctx: CallContext) -> bool:
    """Outside a loop there is nobody to ask for approval, and nowhere to wait."""
    if tool.requires_approval:
        return ctx._in_loop and ctx._guarded is toolset
    return ctx._in_loop or not tool.needs_loop


def _introduction(toolset: BaseToolset) -> Json:
    capabilities: Json = {"tools": {}, "prompts": {}, "resources": {}}
    instructions = {"instructions": toolset.instructions} if toolset.instructions else {}
    return {"capabilities": capabilities, **instructions}


def _initialize(toolset: BaseToolset, params: Json, ctx: CallContext) -> Json:
    ctx.session_id = toolset.on_initialize(params, ctx)
    asked = params.get("protocolVersion")
    version = asked if asked in protocol.LEGACY_VERSIONS else protocol.LEGACY_VERSIONS[0]
    return {"protocolVersion": version, "serverInfo": toolset._info, **_introduction(toolset)}


def _discover(toolset: BaseToolset, params: Json, ctx: CallContext) -> Json:
    return {"supportedVersions": list(protocol.VERSIONS), **_introduction(toolset)}


def _list_tools(toolset: BaseToolset, params: Json, ctx: CallContext) -> Json:
    tools = toolset.available_tools(ctx)
    return {"tools": [tool._listing for tool in tools if _is_open(tool, toolset, ctx)]}


def _call_tool(toolset: BaseToolset, params: Json, ctx: CallContext) -> Json:
    name = _text(params, "name")
    tool = open_tool(toolset, name, ctx)
    if tool is None:
        raise _unknown("tool", name, _list_tools(toolset, params, ctx)["tools"])
    try:
        return tool._call(_arguments(params), ctx)
    except FAILURES as error:
        return error_result(failed(tool.name, error, ctx))


def _list_prompts(toolset: BaseToolset, params: Json, ctx: CallContext) -> Json:
    return {"prompts": [prompt._listing for prompt in toolset.available_prompts(ctx)]}


def _get_prompt(toolset: BaseToolset, params: Json, ctx: CallContext) -> Json:
    name = _text(params, "name")
    prompt = toolset.find_prompt(name, ctx)
    if prompt is None:
        raise _unknown("prompt", name, _list_prompts(toolset, params, ctx)["prompts"])
    return prompt._get(_arguments(params), ctx)


def _list_resources(toolset: BaseToolset, params: Json, ctx: CallContext) -> Json:
    return {"resources": [r.listing for r in toolset._resources.values() if not r.is_template]}


def _list_templates(toolset: BaseToolset, params: Json, ctx: CallContext) -> Json:
    return {"resourceTemplates": [r.listing for r in toolset._resources.values() if r.is_template]}


def _read_resource(toolset: BaseToolset, params: Json, ctx: CallContext) -> Json:
    uri = _text(params, "uri")
    for resource in sorted(toolset._resources.values(), key=lambda r: r.is_template):
        if (arguments := resource.match(uri)) is not None:
            if contents := resource.read(uri, arguments, ctx):
                return {"contents": [contents]}
            break
    modern = protocol.VERSION_KEY in protocol.member(params, "_meta")
    code = Code.INVALID_PARAMS if modern else Code.RESOURCE_NOT_FOUND
    raise McpError("Resource not found", code, {"uri": uri})


def _text(params: Json, key: str) -> str:
    if not isinstance(value := params.get(key), str):
        raise McpError(f"params.{key} must be a string.", Code.INVALID_PARAMS)
    return value


def _arguments(params: Json) -> Any:
    return {} if params.get("arguments") is None else params["arguments"]


def _unknown(kind: str, name: str, listed: list[Json]) -> McpError:
    names = ", ".join(entry["name"] for entry in listed) or "none"
    return McpError(f"There is no {kind} {name!r:.130}. Known: {names}.", Code.INVALID_PARAMS)


_SHARED: dict[str, Callable[[BaseToolset, Json, CallContext], Json]] = {
    "tools/list": _list_tools,
    "tools/call": _call_tool,
    "prompts/list": _list_prompts,
    "prompts/get": _get_prompt,
    "resources/list": _list_resources,
    "resources/templates/list": _list_templates,
    "resources/read": _read_resource,
}
_LEGACY = _SHARED | {"initialize": _initialize, "ping": lambda *_: {}}
_MODERN = _SHARED | {"server/discover": _discover}
