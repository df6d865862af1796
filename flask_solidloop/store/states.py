"""The states that rows go through. Each is stored as its text and equals it."""

from enum import StrEnum


class LoopStatus(StrEnum):
    """The values of `loop.status`. Each member equals its text."""

    QUEUED = "queued"
    RUNNING = "running"
    WAITING = "waiting"
    PAUSED = "paused"
    COMPLETED = "completed"
    FAILED = "failed"
    STOPPED = "stopped"

    @property
    def is_live(self) -> bool:
        """Whether it is queued, running or waiting."""
        return self in ("queued", "running", "waiting")

    @property
    def has_ended(self) -> bool:
        """Whether it has completed, failed or stopped."""
        return self in ("completed", "failed", "stopped")


class WaitingFor(StrEnum):
    """The values of `loop.waiting_for`: why a waiting loop has no step to run."""

    APPROVAL = "approval"
    DECISION = "decision"
    """A person has to settle an interrupted call."""
    ANSWER = "answer"
    """A tool has asked the user a question."""
    AUTHORIZATION = "authorization"
    """Its principal has to connect an account: see `loop.authorization_url`."""
    RESULT = "result"
    """A deferred call has to be settled, or another call with the same business key."""
    CHILDREN = "children"
    LIMIT = "limit"
    PROVIDER = "provider"
    """Its provider is down, or has asked for a pause."""
    RETRY = "retry"
    SCHEDULE = "schedule"

    @property
    def needs_a_person(self) -> bool:
        """Whether the loop goes on only once somebody decides, answers or connects an account."""
        return self in ("approval", "decision", "answer", "authorization")


class Reason(StrEnum):
    """Why a loop paused or failed. `loop.error` has the details."""

    REQUESTED = "requested"
    FROZEN = "frozen"
    FORKED = "forked"
    REWOUND = "rewound"
    MAX_STEPS = "max_steps"
    BUDGET = "budget"
    MIDDLEWARE = "middleware"

    PROVIDER_ERROR = "provider_error"
    RETRIES_EXHAUSTED = "retries_exhausted"
    CONTEXT_OVERFLOW = "context_overflow"
    MAX_DURATION = "max_duration"
    REFUSED = "refused"
    TRUNCATED = "truncated"
    INVALID_OUTPUT = "invalid_output"
    MCP_ERROR = "mcp_error"
    CONFIGURATION = "configuration"
    UNKNOWN_AGENT = "unknown_agent"
    SUBJECT_DELETED = "subject_deleted"
    HOOK_ERROR = "hook_error"
    EXCEPTION = "exception"
    CRASHED = "crashed"


class Role(StrEnum):
    """The values of `message.role`: who said it."""

    USER = "user"
    ASSISTANT = "assistant"
    TOOL = "tool"


class MessageStatus(StrEnum):
    """The values of `message.status`. Only a completed message is in the history."""

    PENDING = "pending"
    STREAMING = "streaming"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"


class CallStatus(StrEnum):
    """The values of `tool_call.status`: due or running, waiting for something, or closed."""

    PENDING = "pending"
    RUNNING = "running"

    AWAITING_APPROVAL = "awaiting_approval"
    AWAITING_ANSWER = "awaiting_answer"
    INTERRUPTED = "interrupted"
    DEFERRED = "deferred"
    DELEGATED = "delegated"

    COMPLETED = "completed"
    FAILED = "failed"
    REJECTED = "rejected"
    CANCELLED = "cancelled"

    @property
    def is_open(self) -> bool:
        """Whether the call has no result yet."""
        return self not in ("completed", "failed", "rejected", "cancelled")


class EventKind(StrEnum):
    """The values of `event.kind`: a request to a model, to an MCP server, or from a client."""

    MODEL = "model"
    MCP = "mcp"
    INBOUND = "inbound"


def is_at_rest(status: LoopStatus, waiting_for: WaitingFor | None) -> bool:
    """Whether a loop has ended, has paused or needs a person."""
    return not status.is_live or bool(waiting_for and waiting_for.needs_a_person)
