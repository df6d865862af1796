"""The toolset that an agent gets beside its own when any of them is deferred."""

from functools import lru_cache
from typing import Annotated, Any

from pydantic import Field
from sqlalchemy.orm import object_session

from flask_solidloop import exact_json
from flask_solidloop.content import storable
from flask_solidloop.errors import ToolError
from flask_solidloop.mcp.base_toolset import BaseToolset
from flask_solidloop.mcp.configured_server import ConfiguredServer
from flask_solidloop.mcp.context import CallContext
from flask_solidloop.mcp.deferred import SEARCH, USE
from flask_solidloop.mcp.servers import as_server
from flask_solidloop.store.queries import tool_search

NAME = "tool_search"
MAX_FOUND = 5


def search_tools(query: Annotated[str, Field(max_length=1000)], ctx: CallContext) -> str:
    """Find deferred tools.

    Args:
        query: A few words on what you want to do, or a tool's name. Empty, it lists all names.
    """
    session = object_session(ctx.loop)
    assert ctx.loop
    assert session
    if found := tool_search.best(session, ctx.loop.id, storable(query), MAX_FOUND):
        return "\n".join([f"Call any of these with {USE}:", *map(exact_json.dumps, found)])
    names = ", ".join(tool_search.names(session, ctx.loop.id)) or "none"
    return f"{'Nothing matches. ' * bool(query.strip())}Search for any of these by name: {names}."


def use_tool(name: str, arguments: dict[str, Any] | None = None) -> str:
    """Refuse a call that names no deferred tool. No other gets here: see `mcp/deferred.py`.

    Args:
        name: The tool's name.
        arguments: Its arguments, which must fit its input_schema.
    """
    raise ToolError(
        f"{name!r:.100} is no tool that {SEARCH} finds. Search first, and call the tools that you "
        "were given directly."
    )


@lru_cache(maxsize=256)
def search_server(servers: tuple[str, ...]) -> ConfiguredServer:
    """`servers` are the names of the deferred ones."""
    toolset = BaseToolset(NAME)
    about = f"Find more tools, of: {', '.join(servers)}. Search before you say that you lack one."
    toolset.tool(search_tools, name=SEARCH, description=about, read_only=True)
    toolset.tool(use_tool, name=USE, description=f"Call a tool that {SEARCH} has found.")
    return as_server(toolset)
