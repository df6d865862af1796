"""A toolset without Flask: a catalog that answers JSON-RPC messages."""

from typing import Any

from flask_solidloop.mcp import methods
from flask_solidloop.mcp.catalog import Catalog
from flask_solidloop.mcp.context import CallContext


class BaseToolset(Catalog):
    """All of a `Toolset` but its blueprint."""

    def deliver(self, message: dict[str, Any], ctx: CallContext) -> dict[str, Any] | None:
        """Answer one JSON-RPC `message` from the caller in `ctx`. A notification gets `None`."""
        return methods.dispatch(self, message, ctx)
