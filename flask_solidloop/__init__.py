"""Durable LLM agents for Flask, on your own PostgreSQL."""

from flask_solidloop.content import Document, Image
from flask_solidloop.errors import ConfigurationError, ToolError
from flask_solidloop.mcp.context import CallContext
from flask_solidloop.mcp.faults import McpError, McpInterrupted, McpTimeout, McpUnavailable
from flask_solidloop.mcp.prompt import Prompt
from flask_solidloop.mcp.servers import HttpServer, McpServer, StdioServer, Transport
from flask_solidloop.mcp.tool import Tool
from flask_solidloop.toolset import Toolset
from flask_solidloop.web.auth import bearer_token

__all__ = [
    "CallContext",
    "ConfigurationError",
    "Document",
    "HttpServer",
    "Image",
    "McpError",
    "McpInterrupted",
    "McpServer",
    "McpTimeout",
    "McpUnavailable",
    "Prompt",
    "StdioServer",
    "Tool",
    "ToolError",
    "Toolset",
    "Transport",
    "bearer_token",
]
