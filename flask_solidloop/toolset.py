"""The public `Toolset`."""

from __future__ import annotations

from flask_solidloop.mcp.toolset import BaseToolset


class Toolset(BaseToolset):
    """Tools, prompts and resources, written once: for agents, and for outside MCP clients."""
