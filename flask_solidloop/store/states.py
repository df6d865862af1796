"""The states that rows go through. Each is stored as its text and equals it."""

from enum import StrEnum


class LoopStatus(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    WAITING = "waiting"
    PAUSED = "paused"
    COMPLETED = "completed"
    FAILED = "failed"
    STOPPED = "stopped"

    @property
    def is_live(self) -> bool:
        return self in ("queued", "running", "waiting")

    @property
    def has_ended(self) -> bool:
        return self in ("completed", "failed", "stopped")


class WaitingFor(StrEnum):
    APPROVAL = "approval"
    DECISION = "decision"
    """A person has to settle an interrupted call."""
    RESULT = "result"
    """A deferred call has to be settled."""
    CHILDREN = "children"
    RETRY = "retry"
    SCHEDULE = "schedule"

    @property
    def needs_a_person(self) -> bool:
        return self in ("approval", "decision")


class Reason(StrEnum):
    """Why a loop paused or failed. `loop.error` has the details."""

    REQUESTED = "requested"
    FROZEN = "frozen"
    FORKED = "forked"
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
    USER = "user"
    ASSISTANT = "assistant"
    TOOL = "tool"


class MessageStatus(StrEnum):
    PENDING = "pending"
    STREAMING = "streaming"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"


class CallStatus(StrEnum):
    PENDING = "pending"
    RUNNING = "running"

    AWAITING_APPROVAL = "awaiting_approval"
    INTERRUPTED = "interrupted"
    DEFERRED = "deferred"
    DELEGATED = "delegated"

    COMPLETED = "completed"
    FAILED = "failed"
    REJECTED = "rejected"
    CANCELLED = "cancelled"

    @property
    def is_open(self) -> bool:
        """It has no result yet."""
        return self not in ("completed", "failed", "rejected", "cancelled")


class EventKind(StrEnum):
    MODEL = "model"
    MCP = "mcp"
    INBOUND = "inbound"


def is_at_rest(status: LoopStatus, waiting_for: WaitingFor | None) -> bool:
    """Whether a loop has ended, has paused or needs a person."""
    return not status.is_live or bool(waiting_for and waiting_for.needs_a_person)
