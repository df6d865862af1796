"""A loop's history as a request holds it, and a guess at its size."""

from copy import copy, deepcopy
from dataclasses import replace
from functools import cached_property

from pydantic_core import to_json

from flask_solidloop.content import Image, attachments_of, text_of
from flask_solidloop.engine.memory import Memory
from flask_solidloop.llm.chat import ChatMessage, ModelRequest, ToolSpec
from flask_solidloop.llm.provider import Provider
from flask_solidloop.store.history import Entry
from flask_solidloop.store.loops import LoopRow

BYTES_PER_TOKEN = 4
TOKENS_PER_IMAGE = 1500
RESULT_SHARE = 0.25
"""Of the window, for one tool result."""

SUMMARY_FOLLOWS = "The conversation so far was too long, and has been replaced by this summary:"


class History:
    def __init__(self, memory: Memory, window: int | None) -> None:
        self.window = window
        self.system = memory.system_prompt
        self.tools = [
            ToolSpec(tool.name, tool.description, tool.input_schema)
            for session in memory.sessions
            for tool in session.tools
        ]
        self.checkpoint = memory.checkpoint
        self.entries = list(map(self._fitted, memory.entries)) if window else memory.entries

    def fill(self, request: ModelRequest) -> None:
        request.system, request.tools = self.system, self.tools
        request.messages = [entry.message for entry in self.entries]
        if self.checkpoint:
            summary = f"{SUMMARY_FOLLOWS}\n\n{self.checkpoint.message.content}"
            request.messages.insert(0, ChatMessage("user", summary))

    @cached_property
    def estimate(self) -> int:
        """The provider's last count since the checkpoint, and a guess for what came after it."""
        tokens, since = 0, self.checkpoint.position if self.checkpoint else -1
        for entry in reversed(self.entries):
            if entry.context_tokens and entry.position > since:
                return tokens + entry.context_tokens
            tokens += tokens_of(entry.message)
        tokens += tokens_of(self.checkpoint.message) if self.checkpoint else 0
        return tokens + tokens_in(self.system or "") + len(to_json(self.tools)) // BYTES_PER_TOKEN

    def _fitted(self, entry: Entry) -> Entry:
        message = entry.message
        if self.window is None or message.role != "tool":
            return entry
        text = text_of(message.content)
        short = shortened(text, int(self.window * RESULT_SHARE))
        if short is text:
            return entry
        attached = attachments_of(message.content)
        return replace(
            entry, message=replace(message, content=[short, *attached] if attached else short)
        )


def window_of(loop: LoopRow, provider: Provider) -> int | None:
    return min(filter(None, [provider.window, loop.overflow_tokens]), default=None)


def unshare(request: ModelRequest) -> None:
    """A request is built from what the process remembers, which no middleware may change."""
    request.tools, request.output_schema = deepcopy((request.tools, request.output_schema))
    request.messages = [copy(message) for message in request.messages]
    for message in request.messages:
        message.content, message.native = copy(message.content), deepcopy(message.native)


def shortened(text: str, tokens: int) -> str:
    """Its start and its end, with a note between them."""
    if len(text) <= tokens or tokens_in(text) <= tokens:
        return text
    kept = len(text) * tokens // tokens_in(text)
    note = f"[{len(text) - kept:,} of {len(text):,} characters were cut here, to fit the context.]"
    return f"{text[: kept - kept // 4]}\n{note}\n{text[len(text) - kept // 4 :]}"


def tokens_in(text: str) -> int:
    return (len(text) if text.isascii() else len(text.encode())) // BYTES_PER_TOKEN


def tokens_of(message: ChatMessage) -> int:
    calls = "".join(call.name + call.arguments for call in message.tool_calls)
    files = sum(
        TOKENS_PER_IMAGE + (0 if isinstance(part, Image) else len(part.data) // 100)
        for part in attachments_of(message.content)
    )
    framing = 10 * (1 + len(message.tool_calls))
    return framing + files + tokens_in(text_of(message.content) + message.reasoning + calls)
