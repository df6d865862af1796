"""Finds the server and the tool behind the name that a model called."""

from dataclasses import dataclass

from flask_solidloop.agent import AnyAgent
from flask_solidloop.engine.runtime.agent_settings import servers_of
from flask_solidloop.errors import ToolError
from flask_solidloop.mcp.configured_server import ConfiguredServer
from flask_solidloop.mcp.offers import OfferedTool
from flask_solidloop.store.queries.sessions import SessionRow


@dataclass(frozen=True, slots=True)
class FoundTool:
    session: SessionRow
    server: ConfiguredServer
    tool: OfferedTool


def find_tool(agent: AnyAgent, sessions: list[SessionRow], name: str) -> FoundTool:
    servers = servers_of(agent)
    names = []
    for session in sessions:
        # The agent may have lost a server, or a tool of it, since the model was told of them.
        server = servers.get(session.name)
        for tool in session.tools:
            if server and server.allows(tool):
                if tool.name == name:
                    return FoundTool(session, server, tool)
                names += [] if tool.is_deferred else [tool.name]
    raise ToolError(f"There is no tool {name!r:.100}. The tools are: {', '.join(names) or 'none'}.")
