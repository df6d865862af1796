"""Our tables, as ordinary SQLAlchemy models with a metadata of their own."""

from flask_solidloop.store.models.actions import Action, BulkAction
from flask_solidloop.store.models.base import SCHEMA, Base, metadata
from flask_solidloop.store.models.charge import Charge
from flask_solidloop.store.models.event import Event
from flask_solidloop.store.models.inbound_session import InboundCall, McpInboundSession
from flask_solidloop.store.models.internal import (
    BusinessKey,
    Callback,
    ScheduleState,
    Worker,
    last_reap,
    live_progress,
    live_text,
)
from flask_solidloop.store.models.loop import Loop
from flask_solidloop.store.models.mcp import McpSession, McpTool
from flask_solidloop.store.models.message import Message
from flask_solidloop.store.models.oauth import OAuthConsent, OAuthGrant, OAuthRegistration
from flask_solidloop.store.models.throttling import LimitBucket, LimitSlot, Outage, SharedLimit
from flask_solidloop.store.models.tool_call import ToolCall

__all__ = [
    "SCHEMA",
    "Action",
    "Base",
    "BulkAction",
    "BusinessKey",
    "Callback",
    "Charge",
    "Event",
    "InboundCall",
    "LimitBucket",
    "LimitSlot",
    "Loop",
    "McpInboundSession",
    "McpSession",
    "McpTool",
    "Message",
    "OAuthConsent",
    "OAuthGrant",
    "OAuthRegistration",
    "Outage",
    "ScheduleState",
    "SharedLimit",
    "ToolCall",
    "Worker",
    "last_reap",
    "live_progress",
    "live_text",
    "metadata",
]
