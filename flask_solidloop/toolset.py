"""The public `Toolset`."""

from __future__ import annotations

from collections.abc import Iterable

from flask import Blueprint

from flask_solidloop.mcp.base_toolset import BaseToolset
from flask_solidloop.web.auth import Auth
from flask_solidloop.web.mcp_blueprint import mcp_blueprint


class Toolset(BaseToolset):
    """Tools, prompts and resources, written once: for agents, and for outside MCP clients."""

    def blueprint(self, *, auth: Auth, allowed_origins: Iterable[str] = ()) -> Blueprint:
        """Serve this toolset over HTTP, at the `url_prefix` that you register it with.

        `auth(token, request)` returns who is calling, or `None` to refuse them.
        """
        return mcp_blueprint(self, auth, allowed_origins)
