"""Fits a stored history to one provider, and that provider's reply to the store.

What is done to a message depends only on the messages before it, so requests grow at the end.
"""

from __future__ import annotations

import json
import re
import secrets
from collections.abc import Iterator
from dataclasses import replace

from flask_solidloop.content import (
    Content,
    Document,
    Image,
    Part,
    attachments_of,
    inlined,
    storable,
    storable_json,
)
from flask_solidloop.llm.arguments import parse_arguments, tidy_arguments
from flask_solidloop.llm.chat import (
    Call,
    ChatMessage,
    Finish,
    ModelRequest,
    Reply,
    ToolSpec,
    forget_spans,
    is_paused,
)
from flask_solidloop.llm.names import PORTABLE_ID, SHORT_ID, CallIds, ToolNames
from flask_solidloop.llm.omissions import Omissions
from flask_solidloop.llm.provider import (
    Provider,
    is_official,
)
from flask_solidloop.llm.provider_errors import AttachmentRefused, Fault, ProviderError
from flask_solidloop.llm.provider_tools import as_plain_text
from flask_solidloop.llm.quirks import origin_of, quirks_of, scoped
from flask_solidloop.llm.reasoning import ReasoningReplay
from flask_solidloop.llm.think_tags import move_to_reasoning
from flask_solidloop.llm.tool_schemas import simplified, with_object_root

_DRAW = ("gemini", "openai_responses")
"""The dialects in which a model gets its own images back."""
_SCHEMA_INSTRUCTION = (
    "When you give your final answer, write only JSON that fits this schema, "
    "with no other text and no code fence:\n"
)
_REFUSES_SCHEMA = re.compile(
    r"response.?(format|mime|(json.?)?schema)|output_(config\.)?format|output_config\W+extra"
    r"|text\.format|json_schema|json mode|structured.output|compiled grammar|\bschema\b",
    re.I,
)
_REFUSES_TOOL_SCHEMA = re.compile(
    r"schema for (function|tool)|input_schema|function.?declarations|schema conversion failed"
    r"|tools\W+\d+\W+(function\W+)?parameters|tool.{0,20}(parameters|schema).{0,20}(invalid|not)",
    re.I,
)


class Translation:
    """One request, adapted to one provider, as `request`. The caller's own is left as it was."""

    def __init__(self, provider: Provider, request: ModelRequest) -> None:
        self._provider = provider
        self._origin = origin_of(provider)
        self._names = ToolNames(tool.name for tool in request.tools)
        self._ids = CallIds()
        self.request = replace(request, quirks=quirks_of(provider, request.quirks))
        self.request.tools = [self._tool(tool) for tool in request.tools]
        self.request.messages = [_readable(message) for message in request.messages]
        self._omissions = Omissions(self.request)
        self._reasoning = ReasoningReplay(provider.dialect, self.request)
        self.request.messages = self._history(self.request.messages)
        if request.output_schema is not None:
            self._ask_for_schema()

    def quirk_in(self, error: ProviderError, body_bytes: int) -> str | None:
        """The new quirk that this refusal calls for, if any."""
        lessons: list[str | None] = [error.quirk]
        if error.status in (400, 422) and error.fault is Fault.PERMANENT:
            lessons += self._quirks_suggested_by(str(error))
        elif error.status == 404 and "item with id" in str(error).lower():
            lessons.append(self._reasoning.learn(str(error)))
        if isinstance(error, AttachmentRefused):
            lessons.append(self._omissions.after_refusal())
        elif error.status == 413:
            lessons.append(self._omissions.after_oversize(body_bytes))
        new = (quirk for quirk in lessons if quirk and quirk not in self.request.quirks)
        return next((scoped(self._provider, quirk) for quirk in new), None)

    def receive(self, reply: Reply) -> None:
        """Make a reply ready to store, in place."""
        text = reply.content
        move_to_reasoning(reply)
        if reply.content != text:
            forget_spans(reply)
        reply.content, reply.reasoning = storable(reply.content), storable(reply.reasoning)
        reply.refusal = reply.refusal and storable(reply.refusal)
        reply.model = storable(str(reply.model or self._provider.model))
        calls: dict[str, Call] = {}
        for call in reply.tool_calls:
            call_id = storable(call.id)
            if not call_id or call_id in calls:
                call_id = f"call_{secrets.token_hex(8)}"
            cut_off = reply.finish is not Finish.STOP and call is reply.tool_calls[-1]
            arguments = tidy_arguments(call.arguments, cut_off=cut_off)
            calls[call_id] = Call(call_id, self._names.from_wire(storable(call.name)), arguments)
        reply.tool_calls = list(calls.values())
        # An unusual id may mean something to its maker, who must be known to get it back.
        has_extras = reply.provider_calls or reply.citations or reply.files
        if reply.native or has_extras or not all(map(PORTABLE_ID.fullmatch, calls)):
            reply.native = storable_json(reply.native or {}) | {
                "provider": self._origin,
                "model": self._provider.model,
                "turn": secrets.token_hex(4),
            }
        reply.meta["reasoning_carried"] = self._reasoning.carried()

    def _quirks_suggested_by(self, refusal: str) -> Iterator[str | None]:
        if _REFUSES_TOOL_SCHEMA.search(refusal):
            schemas = [tool.input_schema for tool in self.request.tools]
            for quirk, rewrite in ("object_roots", with_object_root), ("simple_tools", simplified):
                if any(rewrite(schema) != schema for schema in schemas):
                    yield quirk
        yield self._provider.dialect.learn(refusal, self.request)
        yield self._reasoning.learn(refusal)
        if self.request.output_schema and _REFUSES_SCHEMA.search(refusal):
            yield "no_schema"
        if "length of 9" in refusal:
            yield "short_ids"

    def _tool(self, tool: ToolSpec) -> ToolSpec:
        schema = tool.input_schema
        if "type" not in schema or "properties" not in schema:
            schema = {"type": "object", "properties": {}, **schema}
        if "simple_tools" in self.request.quirks:
            schema = simplified(schema)
        elif "object_roots" in self.request.quirks:
            schema = with_object_root(schema)
        return ToolSpec(self._names.to_wire(tool.name), tool.description or "", schema)

    def _history(self, messages: list[ChatMessage]) -> list[ChatMessage]:
        history = []
        unanswered: list[tuple[str, Call]] = []
        for message in messages:
            if message.role == "assistant":
                turn = self._turn(message)
                unanswered = [
                    (stored.id, sent)
                    for stored, sent in zip(message.tool_calls, turn.tool_calls, strict=True)
                ]
                # Providers refuse a turn with nothing in it, or with reasoning alone.
                if turn.tool_calls or turn.content or (is_paused(turn) and _has_blocks(turn)):
                    history.append(turn)
                continue
            _drop_unfinished_blocks(history)
            if not isinstance(message.content, str):
                message = replace(message, content=self._accepted(message.content))
            if message.answers is not None:
                call = _pop_call(unanswered, message.answers)
                if call is not message.answers and call != message.answers:
                    message = replace(message, answers=call)
            history.append(message)
        return history

    def _accepted(self, content: Content) -> list[Part]:
        return [p if isinstance(p, str) else self._omissions.applied_to(p) for p in content]

    def _turn(self, message: ChatMessage) -> ChatMessage:
        own = message.native is not None and message.native.get("provider") == self._origin
        content, native = self._reasoning.replay(message, own)
        calls = tuple([self._call(call, own) for call in message.tool_calls])
        turn = ChatMessage("assistant", content, message.reasoning, calls, native)
        if _has_blocks(turn):
            turn.provider_calls, turn.citations = message.provider_calls, message.citations
            if (files := attachments_of(message.content)) and self._provider.dialect.name in _DRAW:
                turn.content = [content, *(f for f in files if self._omissions.applied_to(f) is f)]
        return turn

    def _call(self, call: Call, own: bool) -> Call:
        form = SHORT_ID if "short_ids" in self.request.quirks else None if own else PORTABLE_ID
        call_id = self._ids.claim(call.id, bool(form.fullmatch(call.id) if form else call.id))
        name = self._names.to_wire(call.name)
        is_whole = parse_arguments(call.arguments) is not None
        if is_whole and call_id == call.id and name == call.name:
            return call
        return Call(call_id, name, call.arguments if is_whole else "{}")

    def _ask_for_schema(self) -> None:
        """Servers that imitate an API may ignore a schema, or obey it so that no tool is called."""
        request, official = self.request, is_official(self._provider)
        enforced = self._provider.dialect.structured_output and "no_schema" not in request.quirks
        enforced = enforced and (official or not request.tools)
        if not (enforced and official):
            instruction = _SCHEMA_INSTRUCTION + json.dumps(request.output_schema)
            request.system = "\n\n".join(filter(None, [request.system, instruction]))
        if not enforced:
            request.output_schema = None


def _pop_call(unanswered: list[tuple[str, Call]], answered: Call) -> Call:
    for position, (stored_id, _) in enumerate(unanswered):
        if stored_id == answered.id:
            return unanswered.pop(position)[1]
    return answered


def _drop_unfinished_blocks(history: list[ChatMessage]) -> None:
    """A paused turn may end in a provider's own tool call, after which a user may not speak."""
    if not (history and is_paused(history[-1])):
        return
    start = len(history)
    while start and is_paused(history[start - 1]):
        start -= 1
    texts = [as_plain_text(turn) for turn in history[start:]]
    history[start:] = [ChatMessage("assistant", text) for text in texts if text]


def _has_blocks(turn: ChatMessage) -> bool:
    return bool(turn.native and turn.native.get("blocks"))


def _readable(message: ChatMessage) -> ChatMessage:
    """Providers refuse blank parts, a picture sent as a file, and a PDF sent as a picture."""
    if isinstance(message.content, str) or message.role == "assistant":
        return message
    parts: list[Part] = []
    for part in inlined(message.content):
        if isinstance(part, Document) and part.media_type.startswith("image/"):
            parts.append(Image(part.data, part.media_type))
        elif isinstance(part, Image) and part.media_type == "application/pdf":
            parts.append(Document(part.data))
        elif not isinstance(part, str) or part.strip():
            parts.append(part)
    return replace(message, content=parts)
