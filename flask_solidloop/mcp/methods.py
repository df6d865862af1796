"""Answers each JSON-RPC method from a toolset, in the sessionless protocol and the older ones."""

from __future__ import annotations

import logging
from asyncio import CancelledError
from collections.abc import Callable
from typing import Any

from werkzeug.exceptions import HTTPException

from flask_solidloop.errors import ToolError
from flask_solidloop.mcp import protocol
from flask_solidloop.mcp.catalog import Catalog, resources_of, server_info
from flask_solidloop.mcp.context import CallContext, dispatch_state
from flask_solidloop.mcp.prompt import completions_of, prompt_listing, render_prompt
from flask_solidloop.mcp.protocol import Code, Json
from flask_solidloop.mcp.results import as_text, error_result
from flask_solidloop.mcp.serialization import UnsendableResult
from flask_solidloop.mcp.server_errors import McpError
from flask_solidloop.mcp.tool import Tool, listing_of, needs_own_loop, run_tool

logger = logging.getLogger("flask_solidloop")

# Not BaseException: that is how a loop defers a call.
FAILURES = (Exception, SystemExit, CancelledError)


def dispatch(toolset: Catalog, message: Any, ctx: CallContext) -> Json | None:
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
        is_refusal = isinstance(dispatch_state(ctx).failure, ToolError)
        code = Code.INVALID_PARAMS if is_refusal else Code.INTERNAL_ERROR
        return toolset.error(message, code, text)


def failed(name: str, error: BaseException, ctx: CallContext) -> str:
    """Keep an exception for the log, and tell the caller only its class: its text may be secret."""
    if isinstance(error, HTTPException) and 400 <= (error.code or 0) < 500:
        # Werkzeug's own descriptions speak of URLs and browsers.
        is_own = "description" in vars(error) or not type(error).__module__.startswith("werkzeug")
        error = ToolError(
            as_text(error.description if is_own and error.description else error.name)
        )
    dispatch_state(ctx).failure = error
    if isinstance(error, ToolError):
        return str(error)
    logger.error("%.80r failed", name, exc_info=error)
    if isinstance(error, UnsendableResult):
        return f"{name:.128} ran, but its result is lost. {error}"
    return f"{name:.128} failed with {type(error).__name__}."


def failure_reply(toolset: Catalog, message: Json, error: Exception, ctx: CallContext) -> Json:
    """The reply for an exception from outside the tool: an overridden `deliver`, or the commit."""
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


def visible_tool(toolset: Catalog, name: str, ctx: CallContext) -> Tool | None:
    tool = toolset.find_tool(name, ctx)
    return tool if tool is not None and _is_open(tool, toolset, ctx) else None


def _is_open(tool: Tool, toolset: Catalog, ctx: CallContext) -> bool:
    """Whether this caller may use the tool. Only a loop can wait for an approval or a result."""
    state = dispatch_state(ctx)
    if needs_own_loop(tool):
        return state.in_loop and state.addressee is toolset
    return state.in_loop or not tool.needs_loop


def _introduction(toolset: Catalog) -> Json:
    capabilities: Json = {"tools": {}, "prompts": {}, "resources": {}, "completions": {}}
    instructions = {"instructions": toolset.instructions} if toolset.instructions else {}
    return {"capabilities": capabilities, **instructions}


def _initialize(toolset: Catalog, params: Json, ctx: CallContext) -> Json:
    ctx.session_id = toolset.on_initialize(params, ctx)
    asked = params.get("protocolVersion")
    version = asked if asked in protocol.LEGACY_VERSIONS else protocol.LEGACY_VERSIONS[0]
    return {
        "protocolVersion": version,
        "serverInfo": server_info(toolset),
        **_introduction(toolset),
    }


def _discover(toolset: Catalog, params: Json, ctx: CallContext) -> Json:
    return {"supportedVersions": list(protocol.VERSIONS), **_introduction(toolset)}


def _list_tools(toolset: Catalog, params: Json, ctx: CallContext) -> Json:
    tools = toolset.available_tools(ctx)
    return {"tools": [listing_of(tool) for tool in tools if _is_open(tool, toolset, ctx)]}


def _call_tool(toolset: Catalog, params: Json, ctx: CallContext) -> Json:
    name = _text(params, "name")
    tool = visible_tool(toolset, name, ctx)
    if tool is None:
        raise _unknown("tool", name, _list_tools(toolset, params, ctx)["tools"])
    try:
        return run_tool(tool, _arguments(params), ctx)
    except FAILURES as error:
        return error_result(failed(tool.name, error, ctx))


def _list_prompts(toolset: Catalog, params: Json, ctx: CallContext) -> Json:
    return {"prompts": [prompt_listing(prompt) for prompt in toolset.available_prompts(ctx)]}


def _get_prompt(toolset: Catalog, params: Json, ctx: CallContext) -> Json:
    name = _text(params, "name")
    prompt = toolset.find_prompt(name, ctx)
    if prompt is None:
        raise _unknown("prompt", name, _list_prompts(toolset, params, ctx)["prompts"])
    return render_prompt(prompt, _arguments(params), ctx)


def _list_resources(toolset: Catalog, params: Json, ctx: CallContext) -> Json:
    return {"resources": [r.listing for r in resources_of(toolset) if not r.is_template]}


def _list_templates(toolset: Catalog, params: Json, ctx: CallContext) -> Json:
    return {"resourceTemplates": [r.listing for r in resources_of(toolset) if r.is_template]}


def _read_resource(toolset: Catalog, params: Json, ctx: CallContext) -> Json:
    uri = _text(params, "uri")
    for resource in sorted(resources_of(toolset), key=lambda r: r.is_template):
        if (arguments := resource.match(uri)) is not None:
            if contents := resource.read(uri, arguments, ctx):
                return {"contents": [contents]}
            break
    modern = protocol.VERSION_KEY in protocol.member(params, "_meta")
    code = Code.INVALID_PARAMS if modern else Code.RESOURCE_NOT_FOUND
    raise McpError("Resource not found", code, {"uri": uri})


def _complete(toolset: Catalog, params: Json, ctx: CallContext) -> Json:
    ref, argument = protocol.member(params, "ref"), protocol.member(params, "argument")
    match ref:
        case {"type": "ref/prompt", "name": str(name)}:
            if (prompt := toolset.find_prompt(name, ctx)) is None:
                raise _unknown("prompt", name, _list_prompts(toolset, params, ctx)["prompts"])
            completions = completions_of(prompt)
        case {"type": "ref/resource", "uri": str(uri)}:
            if uri not in (known := {each.uri: each for each in resources_of(toolset)}):
                raise _unknown("resource", uri, [{"name": each} for each in known])
            completions = known[uri].completions
        case _:
            raise McpError("params.ref must name a prompt or a resource.", Code.INVALID_PARAMS)
    wanted, typed = argument.get("name"), argument.get("value")
    if not isinstance(wanted, str) or not isinstance(typed, str):
        raise McpError("params.argument must have a name and a value.", Code.INVALID_PARAMS)
    others = protocol.member(protocol.member(params, "context"), "arguments")
    return completions.suggest(wanted, typed, others, ctx)


def _text(params: Json, key: str) -> str:
    if not isinstance(value := params.get(key), str):
        raise McpError(f"params.{key} must be a string.", Code.INVALID_PARAMS)
    return value


def _arguments(params: Json) -> Any:
    return {} if params.get("arguments") is None else params["arguments"]


def _unknown(kind: str, name: str, listed: list[Json]) -> McpError:
    names = ", ".join(entry["name"] for entry in listed) or "none"
    return McpError(f"There is no {kind} {name!r:.130}. Known: {names}.", Code.INVALID_PARAMS)


_SHARED: dict[str, Callable[[Catalog, Json, CallContext], Json]] = {
    "tools/list": _list_tools,
    "tools/call": _call_tool,
    "prompts/list": _list_prompts,
    "prompts/get": _get_prompt,
    "resources/list": _list_resources,
    "resources/templates/list": _list_templates,
    "resources/read": _read_resource,
    "completion/complete": _complete,
}
_LEGACY = _SHARED | {"initialize": _initialize, "ping": lambda *_: {}}
_MODERN = _SHARED | {"server/discover": _discover}
