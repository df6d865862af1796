"""The `params` that make a provider run tools of its own, such as a search or an MCP connector."""

from typing import Any

_TOOLS = ("tools", "web_search_options", "mcp_servers")
# A provider refuses these in a request that lacks the tools which they are about.
_SETTINGS = (
    *("container", "max_tool_calls", "tool_choice", "parallel_tool_calls"),
    *("toolConfig", "tool_config"),
)


def has_tools(params: dict[str, Any]) -> bool:
    return any(params.get(key) is not None for key in _TOOLS)


def without_tools(params: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in params.items() if key not in _TOOLS + _SETTINGS}
