"""How a request to a server fails. What matters most is whether it may have taken effect."""

from __future__ import annotations

from typing import Any

from flask_solidloop.errors import SolidLoopError


class McpFault(SolidLoopError):
    """The base of every error in a request to an MCP server."""

    retry_after: float | None = None
    """Seconds that the server asks us to wait before the next request."""


class McpError(McpFault):
    """An MCP server answered with an error.

    Args:
        message: What it said.
        code: The JSON-RPC error code, if any.
        data: The JSON-RPC error's data, if any.
        status: The HTTP status, if any.
    """

    def __init__(
        self, message: str, code: int | None = None, data: Any = None, status: int | None = None
    ) -> None:
        super().__init__(message)
        self.code = code
        self.data = data
        self.status = status


class McpUnavailable(McpFault):
    """A request to an MCP server surely had no effect, and may succeed later.

    Args:
        message: What went wrong.
        retry_after: Seconds to wait before the next try.
    """

    def __init__(self, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class McpInterrupted(McpFault):
    """A request was sent to an MCP server, and nobody knows whether it took effect."""


class McpTimeout(McpFault):
    """A request was sent to an MCP server, and no answer came in time. It may have taken effect."""


class AuthorizationRequired(McpError):
    """The principal has to connect their account first. The step waits in `waitlist`."""

    def __init__(self, waitlist: str) -> None:
        super().__init__("Its principal has yet to connect their account.", status=401)
        self.waitlist = waitlist
