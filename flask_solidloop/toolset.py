"""The public `Toolset`."""

from __future__ import annotations

from collections.abc import Iterable

from flask import Blueprint

from flask_solidloop.mcp.base_toolset import BaseToolset
from flask_solidloop.web.auth import Auth
from flask_solidloop.web.mcp_blueprint import mcp_blueprint


class Toolset(BaseToolset):
    """A named group of tools, prompts and resources, for agents and for outside MCP clients.

    Args:
        name: Names it in the admin, the wire log and to clients.
        version: Reported to MCP clients.
        instructions: Tells MCP clients how to use it.
        deferred: An agent's model gets its tools by searching for them, and not in each request.
    """

    def blueprint(self, *, auth: Auth, allowed_origins: Iterable[str] = ()) -> Blueprint:
        """Make a blueprint that serves this toolset over MCP, at the `url_prefix` you give it.

        Args:
            auth: A function of `(token, request)` that returns who is calling, or `None` to refuse
                them. See `bearer_token` and `jwt_token`.
            allowed_origins: The web origins, besides loopback, whose pages may call it.
        """
        return mcp_blueprint(self, auth, allowed_origins)
