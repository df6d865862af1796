"""A loop's history as a request holds it, and a guess at its size."""

from dataclasses import replace
from functools import cached_property
from itertools import groupby

from pydantic_core import to_json

from flask_solidloop.content import Document, Image, attachments_of, inlined, parts_of, text_of
from flask_solidloop.engine.runtime.history_cache import LoopHistory
from flask_solidloop.engine.steps.turn.deferred_calls import with_calls_wrapped
from flask_solidloop.llm.chat import ChatMessage, ToolSpec
from flask_solidloop.store.queries.history import Entry

BYTES_PER_TOKEN = 4
TOKENS_PER_IMAGE = 1500
RESULT_SHARE = 0.25
"""Of the window, for one tool result."""
RESULTS_SHARE = 0.5
"""Of the window, for all the results of one turn."""

SUMMARY_FOLLOWS = "The conversation so far was too long, and has been replaced by this summary:"


class PromptHistory:
    """The history with its tool results cut to fit the smallest of `windows`."""

    def __init__(self, history: LoopHistory, *windows: int | None) -> None:
        self.window = window = min(filter(None, windows), default=None)
        self.system = history.system_prompt
        self.tools = [
            ToolSpec(tool.name, tool.description, tool.input_schema)
            for session in history.sessions
            for tool in session.tools
            if not tool.is_deferred
        ]
        self._sessions = history.sessions
        self.checkpoint, self._was_handed_over = history.checkpoint, history.was_handed_over
        self.entries = _with_results_cut(history.entries, window) if window else history.entries

    def messages(self) -> list[ChatMessage]:
        messages = with_calls_wrapped([entry.message for entry in self.entries], self._sessions)
        if self._was_handed_over and not self.tools:
            messages = [_without_calls(message) for message in messages]
        if self.checkpoint:
            summary = f"{SUMMARY_FOLLOWS}\n\n{self.checkpoint.message.content}"
            messages.insert(0, ChatMessage("user", summary))
        return messages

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


def _without_calls(message: ChatMessage) -> ChatMessage:
    """A call or its result as text, since a provider may refuse them in a request with no tools."""
    if call := message.answers:
        return ChatMessage("user", [f"[Result of {call.name}]", *parts_of(message.content)])
    if made := [f"[Called {call.name} with {call.arguments}]" for call in message.tool_calls]:
        return ChatMessage("assistant", "\n".join([text_of(message.content), *made]).strip())
    return message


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
    content = inlined(message.content)
    calls = "".join(call.name + call.arguments for call in message.tool_calls)
    files = sum(map(tokens_of_file, attachments_of(content)))
    framing = 10 * (1 + len(message.tool_calls))
    if message.provider_calls:  # Their results go back whole, and are mostly encrypted.
        calls += str(message.native)
    return framing + files + tokens_in(text_of(content) + message.reasoning + calls)


def tokens_of_file(part: Image | Document) -> int:
    return TOKENS_PER_IMAGE + (0 if isinstance(part, Image) else len(part.data) // 100)


def _with_results_cut(entries: list[Entry], window: int) -> list[Entry]:
    """A cut depends only on the results of its own turn, so later requests repeat it exactly."""
    fitted: list[Entry] = []
    for are_results, run in groupby(entries, lambda entry: entry.message.role == "tool"):
        if not are_results:
            fitted += run
            continue
        results = [(entry, text_of(inlined(entry.message.content))) for entry in run]
        most = _tokens_for_each([tokens_in(text) for _, text in results], window)
        fitted += (_cut(entry, text, most) for entry, text in results)
    return fitted


def _tokens_for_each(sizes: list[int], window: int) -> int:
    """The small results stay whole, and the large ones share the rest equally."""
    most, room = int(window * RESULT_SHARE), int(window * RESULTS_SHARE)
    for done, size in enumerate(sorted(sizes)):
        if min(size, most) > (share := room // (len(sizes) - done)):
            return share
        room -= min(size, most)
    return most


def _cut(entry: Entry, text: str, tokens: int) -> Entry:
    if (short := shortened(text, tokens)) is text:
        return entry
    attached = attachments_of(inlined(entry.message.content))
    content = [short, *attached] if attached else short
    return replace(entry, message=replace(entry.message, content=content))
