"""A request and its reply, in the form that every dialect reads and writes."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from decimal import Decimal
from enum import StrEnum
from typing import Any, Literal

from flask_solidloop.content import Content, Document, Image

HOSTED_FILES = "hosted_files"
"""The key in `Reply.native` for files that the model made and the provider holds."""


@dataclass(frozen=True, slots=True)
class Call:
    """A model's request to run a tool.

    Args:
        id: The provider's id for the call.
        name: The tool's name.
        arguments: JSON text, so that it is replayed byte for byte. It may be cut off.
    """

    id: str
    name: str
    arguments: str = "{}"


@dataclass(frozen=True, slots=True)
class Citation:
    """A source that a reply cites. A part that the provider does not give is `None`.

    Args:
        url: The address of a web page. It is the model's text: check its scheme before you link it.
        title: The page's title, or the file's name.
        quote: The passage of the source.
        file_id: The provider's id for a file.
        start: Where the text that rests on this source starts in the reply's text.
        end: Where it ends, so that `text[start:end]` is that text.
    """

    url: str | None = None
    title: str | None = None
    quote: str | None = None
    file_id: str | None = None
    start: int | None = None
    end: int | None = None


@dataclass(frozen=True, slots=True)
class ProviderCall:
    """What the provider did by itself during a turn, such as a web search, or an unknown part.

    Args:
        name: The provider's name for the tool, or for the kind of part.
        input: What it was run with, as JSON text.
        output: What came of it, as JSON text. `None` if that comes in the next turn.
    """

    name: str
    input: str = ""
    output: str | None = ""


@dataclass(slots=True)
class ChatMessage:
    """One message of a request. Results follow their assistant message, in the calls' order.

    Args:
        role: Who said it.
        content: Text, or a list of text, `Image` and `Document` parts.
        reasoning: An assistant's reasoning, as text.
        tool_calls: The calls that an assistant made.
        native: An assistant's `Reply.native`.
        answers: The call that a tool message is the result of.
        is_error: Whether that call failed.
        provider_calls: What the provider ran in an assistant's turn.
        citations: The sources that an assistant cited.
    """

    role: Literal["user", "assistant", "tool"]
    content: Content = ""
    reasoning: str = ""
    tool_calls: tuple[Call, ...] = ()
    native: dict[str, Any] | None = None
    answers: Call | None = None
    is_error: bool = False
    provider_calls: tuple[ProviderCall, ...] = ()
    citations: tuple[Citation, ...] = ()


@dataclass(frozen=True, slots=True)
class ToolSpec:
    """A tool as a model is told of it: its `name`, `description` and JSON `input_schema`."""

    name: str
    description: str
    input_schema: dict[str, Any]


@dataclass(slots=True)
class ModelRequest:
    """What is sent to a model, before a dialect encodes it. Middleware has it as `turn.request`.

    Args:
        system: The system prompt.
        messages: The history, oldest first.
        tools: The tools that the model may call.
        params: Merged into the body. It starts as a copy of the provider's.
        headers: Sent with the request. It starts as a copy of the provider's.
        output_schema: The JSON Schema that a final answer must fit.
        reasoning_strategies: The agent's setting of that name.
        quirks: What this loop has learned from earlier refusals: see `Dialect.learn`.
    """

    system: str | None = None
    messages: list[ChatMessage] = field(default_factory=list)
    tools: list[ToolSpec] = field(default_factory=list)
    params: dict[str, Any] = field(default_factory=dict, repr=False)
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    output_schema: dict[str, Any] | None = None
    reasoning_strategies: list[str] | None = None
    quirks: frozenset[str] = frozenset()


@dataclass(frozen=True, slots=True)
class Billing:
    """What a reply says about its price, beyond the four counts of `Usage`."""

    api: tuple[str, str]
    """The provider and the API flavour under which genai-prices can read `report`."""
    report: dict[str, Any]
    """The provider's own usage report, under its own key."""
    options: dict[str, Any] = field(default_factory=dict)
    """What selects a price variant, such as the `service_tier`."""
    web_searches: int = 0
    file_searches: int = 0
    cost: Decimal | None = None
    """The dollars that a gateway says it has charged."""
    image_model: tuple[str, dict[str, Any]] | None = None
    """The model that drew images for this reply, and its usage report."""
    is_incomplete: bool = False
    """The provider ran something whose price the reply does not show."""


@dataclass(frozen=True, slots=True)
class Usage:
    """The tokens that one request used.

    Args:
        prompt: All that the model read, `cached` and `cache_write` included.
        completion: All that it wrote, reasoning included.
        cached: Read from the provider's cache.
        cache_write: Written to the provider's cache.
        billing: What else a built-in dialect has read about the price.
    """

    prompt: int = 0
    completion: int = 0
    cached: int = 0
    cache_write: int = 0
    billing: Billing | None = field(default=None, compare=False, repr=False)


class Finish(StrEnum):
    """Why the model stopped writing. Whether it called tools is told by its calls alone."""

    STOP = "stop"
    LENGTH = "length"
    REFUSED = "refused"


@dataclass(slots=True)
class Reply:
    """What a model answered, in the form that every dialect gives. Middleware has `turn.reply`.

    Args:
        content: The answer's text.
        reasoning: The model's reasoning, as text.
        tool_calls: The calls that it made.
        finish: Why it stopped writing.
        refusal: The provider's words for a refusal or a blocked prompt.
        usage: `None` when the provider reported none.
        model: The model that the provider says answered.
        native: JSON that only this provider can read back, such as signed reasoning.
        ttft: Seconds from sending the request to the first token.
        tps: Tokens written a second.
        meta: Becomes the message's `meta`.
        files: The images and documents that the model made.
        provider_calls: What the provider ran by itself.
        citations: The sources that the answer cites.
    """

    content: str = ""
    reasoning: str = ""
    tool_calls: list[Call] = field(default_factory=list)
    finish: Finish = Finish.STOP
    refusal: str | None = None
    usage: Usage | None = None
    model: str | None = None
    native: dict[str, Any] | None = None
    ttft: float | None = None
    tps: float | None = None
    meta: dict[str, Any] = field(default_factory=dict)
    files: list[Image | Document] = field(default_factory=list)
    provider_calls: list[ProviderCall] = field(default_factory=list)
    citations: list[Citation] = field(default_factory=list)


def is_paused(turn: Reply | ChatMessage) -> bool:
    """Whether the provider broke this turn off, and goes on with it when it is sent back."""
    return bool(turn.native and turn.native.get("paused"))


def is_continued(turn: ChatMessage) -> bool:
    """Whether the next turn holds the rest of this one, so that the two must stay together."""
    return is_paused(turn) or any(call.output is None for call in turn.provider_calls)


def forget_spans(reply: Reply) -> None:
    """Keep the citations of a reply whose text has been changed, but not their places in it."""
    reply.citations = [replace(each, start=None, end=None) for each in reply.citations]
