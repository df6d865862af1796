"""Durable LLM agents for Flask, on your own PostgreSQL."""

from flask_solidloop.admin import Operator
from flask_solidloop.agent import Agent
from flask_solidloop.content import Document, Image
from flask_solidloop.engine.maintenance.retention import Pruned
from flask_solidloop.errors import (
    ConfigurationError,
    Hold,
    InvalidTransition,
    Pause,
    Postpone,
    Refuse,
    Revise,
    SolidLoopError,
    ToolError,
    Unanswered,
)
from flask_solidloop.extension import SolidLoop
from flask_solidloop.limits import Budget, Compaction, Limit
from flask_solidloop.llm.chat import (
    Call,
    ChatMessage,
    Citation,
    Finish,
    ModelRequest,
    ProviderCall,
    Reply,
    ToolSpec,
    Usage,
)
from flask_solidloop.llm.dialect import Dialect, Target
from flask_solidloop.llm.dialects.bedrock import Bedrock
from flask_solidloop.llm.dialects.vertex import Vertex
from flask_solidloop.llm.pricing import Price
from flask_solidloop.llm.provider import Provider
from flask_solidloop.llm.provider_errors import Fault, ProviderError
from flask_solidloop.mcp.context import CallContext
from flask_solidloop.mcp.oauth.options import OAuth
from flask_solidloop.mcp.prompt import Prompt
from flask_solidloop.mcp.questions import Question
from flask_solidloop.mcp.server_errors import McpError, McpInterrupted, McpTimeout, McpUnavailable
from flask_solidloop.mcp.servers import HttpServer, McpServer, StdioServer
from flask_solidloop.mcp.tool import Tool
from flask_solidloop.mcp.transport import Transport
from flask_solidloop.middleware.stack import Stack
from flask_solidloop.middleware.tool_run import ToolRun
from flask_solidloop.middleware.turn import Turn, parse_xml_tool_calls
from flask_solidloop.store.migrations import upgrade_schema
from flask_solidloop.store.models import (
    Event,
    Loop,
    McpInboundSession,
    McpSession,
    McpTool,
    Message,
    ToolCall,
)
from flask_solidloop.store.queries.charges import UsageRow
from flask_solidloop.store.states import (
    CallStatus,
    EventKind,
    LoopStatus,
    MessageStatus,
    Reason,
    Role,
    WaitingFor,
)
from flask_solidloop.toolset import Toolset
from flask_solidloop.update import Update
from flask_solidloop.web.auth import bearer_token
from flask_solidloop.web.jwt_auth import jwt_token

__all__ = [
    "Agent",
    "Bedrock",
    "Budget",
    "Call",
    "CallContext",
    "CallStatus",
    "ChatMessage",
    "Citation",
    "Compaction",
    "ConfigurationError",
    "Dialect",
    "Document",
    "Event",
    "EventKind",
    "Fault",
    "Finish",
    "Hold",
    "HttpServer",
    "Image",
    "InvalidTransition",
    "Limit",
    "Loop",
    "LoopStatus",
    "McpError",
    "McpInboundSession",
    "McpInterrupted",
    "McpServer",
    "McpSession",
    "McpTimeout",
    "McpTool",
    "McpUnavailable",
    "Message",
    "MessageStatus",
    "ModelRequest",
    "OAuth",
    "Operator",
    "Pause",
    "Postpone",
    "Price",
    "Prompt",
    "Provider",
    "ProviderCall",
    "ProviderError",
    "Pruned",
    "Question",
    "Reason",
    "Refuse",
    "Reply",
    "Revise",
    "Role",
    "SolidLoop",
    "SolidLoopError",
    "Stack",
    "StdioServer",
    "Target",
    "Tool",
    "ToolCall",
    "ToolError",
    "ToolRun",
    "ToolSpec",
    "Toolset",
    "Transport",
    "Turn",
    "Unanswered",
    "Update",
    "Usage",
    "UsageRow",
    "Vertex",
    "WaitingFor",
    "bearer_token",
    "jwt_token",
    "parse_xml_tool_calls",
    "upgrade_schema",
]
