"""How a request to a server fails. What matters most is whether it may have taken effect."""

from __future__ import annotations

from typing import Any

from flask_solidloop.errors import SolidLoopError


class McpFault(SolidLoopError):
    """The base of the four below."""

    retry_after: float | None = None
    """Seconds that the server asks us to wait before the next request."""


class McpError(McpFault):
    """The server answered with an error: a JSON-RPC `code`, an HTTP `status`, or both."""

    def __init__(
        self, message: str, code: int | None = None, data: Any = None, status: int | None = None
    ) -> None:
        super().__init__(message)
        self.code = code
        self.data = data
        self.status = status


class McpUnavailable(McpFault):
    """The request surely had no effect, and may succeed later."""

    def __init__(self, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class McpInterrupted(McpFault):
    """The request was sent, and nobody knows what became of it."""


class McpTimeout(McpFault):
    """The request was sent, and no answer came in time."""
