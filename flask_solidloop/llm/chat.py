"""A request and its reply, in the form that every dialect reads and writes."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Literal

from flask_solidloop.content import Content


@dataclass(frozen=True, slots=True)
class Call:
    """A model's wish to run a tool.

    `arguments` is JSON text, so that it is replayed byte for byte. It may be cut off.
    """

    id: str
    name: str
    arguments: str = "{}"


@dataclass(slots=True)
class ChatMessage:
    """One message of a request. Results follow their assistant message, in the calls' order."""

    role: Literal["user", "assistant", "tool"]
    content: Content = ""
    reasoning: str = ""
    tool_calls: tuple[Call, ...] = ()
    native: dict[str, Any] | None = None
    """An assistant message's `Reply.native`."""
    answers: Call | None = None
    """The call that a tool message is the result of."""
    is_error: bool = False


@dataclass(frozen=True, slots=True)
class ToolSpec:
    name: str
    description: str
    input_schema: dict[str, Any]


@dataclass(slots=True)
class ModelRequest:
    system: str | None = None
    messages: list[ChatMessage] = field(default_factory=list)
    tools: list[ToolSpec] = field(default_factory=list)
    params: dict[str, Any] = field(default_factory=dict, repr=False)
    """Passed through to the body. The engine starts it as a copy of the provider's."""
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    """Sent with the request. The engine starts it as a copy of the provider's."""
    output_schema: dict[str, Any] | None = None
    """The JSON Schema that a final answer must fit."""
    reasoning_strategies: list[str] | None = None
    quirks: frozenset[str] = frozenset()
    """What this loop has learned from earlier refusals: see `ProviderError.quirk`."""


@dataclass(frozen=True, slots=True)
class Usage:
    """Tokens. `prompt` includes those read from and written to the provider's cache."""

    prompt: int = 0
    completion: int = 0
    cached: int = 0
    cache_write: int = 0


class Finish(StrEnum):
    """Why the model stopped writing. Whether it called tools is told by its calls alone."""

    STOP = "stop"
    LENGTH = "length"
    REFUSED = "refused"


@dataclass(slots=True)
class Reply:
    content: str = ""
    reasoning: str = ""
    tool_calls: list[Call] = field(default_factory=list)
    finish: Finish = Finish.STOP
    refusal: str | None = None
    """The provider's words for a refusal or a blocked prompt."""
    usage: Usage | None = None
    """`None` when the provider reported none."""
    model: str | None = None
    native: dict[str, Any] | None = None
    """What only the provider that wrote it can read back, such as signed reasoning, as JSON."""
    ttft: float | None = None
    """Seconds from sending the request to the first token."""
    tps: float | None = None
    meta: dict[str, Any] = field(default_factory=dict)
    """Becomes the message's `meta`."""


def is_paused(turn: Reply | ChatMessage) -> bool:
    """Whether the provider broke this turn off, and goes on with it when it is sent back."""
    return bool(turn.native and turn.native.get("paused"))
