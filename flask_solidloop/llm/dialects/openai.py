"""OpenAI's chat completions, as spoken by most gateways and local servers too."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from flask_solidloop.content import Content, Image, Part, attachments_of, text_of
from flask_solidloop.llm.chat import ChatMessage, ModelRequest, Reply
from flask_solidloop.llm.dialect import JSON, Dialect, OnText, Target
from flask_solidloop.llm.dialects import openai_reply
from flask_solidloop.llm.dialects.fields import data_url, filename, marked, openai_url
from flask_solidloop.llm.dialects.gemini import VERTEX_STAND_IN
from flask_solidloop.llm.reasoning import STRATEGIES

_FIELD = r"(reasoning_content|thought_signature)"
_DEMANDS = re.compile(rf"[Mm]issing (?:a )?\W?{_FIELD}|{_FIELD}.{{0,30}}(?:passed back|is missing)")


class OpenAI(Dialect):
    """A turn's blocks are `fields`, the keys that held its reasoning, and any signed extras."""

    name = "openai"
    base_url = "https://api.openai.com/v1"
    base_url_variable = "OPENAI_BASE_URL"
    key_variables = ("OPENAI_API_KEY",)
    structured_output = True

    def url(self, target: Target) -> str:
        return openai_url(target.base_url, "/chat/completions")

    def encode(self, request: ModelRequest, target: Target) -> JSON:
        body: JSON = {"model": target.model, "stream": target.stream}
        if target.stream and "no_stream_options" not in request.quirks:
            body["stream_options"] = {"include_usage": True}
        if request.tools:
            body["tools"] = [
                {
                    "type": "function",
                    "function": {
                        "name": tool.name,
                        "description": tool.description,
                        "parameters": tool.input_schema,
                    },
                }
                for tool in request.tools
            ]
        if request.output_schema is not None:
            schema = {"name": "output", "schema": request.output_schema}
            body["response_format"] = {"type": "json_schema", "json_schema": schema}
        body["messages"] = _messages(request)
        return body

    def decode(self, body: JSON) -> Reply:
        return openai_reply.read_body(body)

    def decode_stream(self, events: Iterator[JSON], on_text: OnText) -> Reply:
        return openai_reply.read_stream(events, on_text)

    def carry(self, blocks: Any, reasoning: str, request: ModelRequest) -> Any:
        strategies = request.reasoning_strategies or ()
        carried: JSON = {}
        if blocks and "no_echo" not in request.quirks:
            if "echo" in strategies:
                carried = dict(blocks)
            elif "anthropic_signed" in strategies or "gemini_signed" in strategies:
                carried = _signed(blocks)
        keys = [strategy for strategy in strategies if strategy not in STRATEGIES]
        carried["fields"] = [*carried.get("fields", ()), *keys] if reasoning else []
        return carried if any(carried.values()) else None

    def learn(self, refusal: str, request: ModelRequest) -> str | None:
        if "stream_options" in refusal:
            return "no_stream_options"
        if "role 'user' after role 'tool'" in refusal:
            return "no_user_after_tool"
        if demand := _DEMANDS.search(refusal):
            return f"needs_{demand[1] or demand[2]}"
        for field in _echoed_fields(request):
            if re.search(rf"\b{field}\b(?![ .](effort|model))", refusal):
                return "no_echo"
        return None


def _messages(request: ModelRequest) -> list[JSON]:
    messages: list[JSON] = [{"role": "system", "content": request.system}] if request.system else []
    files: list[Part] = []

    def add_user(content: Content) -> None:
        if "no_user_after_tool" in request.quirks and messages and messages[-1]["role"] == "tool":
            messages.append({"role": "assistant", "content": "OK."})
        messages.append({"role": "user", "content": _content(content)})

    for message in request.messages:
        if (call := message.answers) is not None:
            text = marked(message, text_of(message.content))
            # A tool message holds only text, so its files follow the turn's last result.
            if attached := attachments_of(message.content):
                files += [f"From the result of {call.name} ({call.id}):", *attached]
                text = text or "The result is attached below."
            messages.append({"role": "tool", "tool_call_id": call.id, "content": text})
            continue
        if files:
            add_user(files)
            files = []
        if message.role == "assistant":
            messages.append(_assistant(message, request.quirks))
        else:
            add_user(message.content)
    if files:
        add_user(files)
    return messages


def _content(content: Content) -> str | list[JSON]:
    return [_part(part) for part in content] if attachments_of(content) else text_of(content)


def _part(part: Part) -> JSON:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if isinstance(part, Image):
        return {"type": "image_url", "image_url": {"url": data_url(part)}}
    return {"type": "file", "file": {"filename": filename(part), "file_data": data_url(part)}}


def _assistant(message: ChatMessage, quirks: frozenset[str]) -> JSON:
    turn: JSON = {"role": "assistant", "content": message.content or None}
    calls: list[JSON] = [
        {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
        for c in message.tool_calls
    ]
    if calls:
        turn["tool_calls"] = calls
    if blocks := message.native and message.native.get("blocks"):
        _add_reasoning(turn, message, blocks)
    # These two want their field even on a turn that another model wrote.
    if "needs_reasoning_content" in quirks:
        turn.setdefault("reasoning_content", "")
    if "needs_thought_signature" in quirks and calls:
        calls[0].setdefault("extra_content", {"google": {"thought_signature": VERTEX_STAND_IN}})
    return turn


def _add_reasoning(turn: JSON, message: ChatMessage, blocks: JSON) -> None:
    for key in ("reasoning_details", "extra_content"):
        if blocks.get(key):
            turn[key] = blocks[key]
    for call, extra in zip(turn.get("tool_calls", ()), blocks.get("call_extras", ()), strict=False):
        if extra:
            call["extra_content"] = extra
    for field in blocks["fields"]:
        if field == openai_reply.THINKING_PARTS:
            thought = {"type": "thinking", "thinking": [_part(message.reasoning)]}
            turn["content"] = [thought, *([_part(turn["content"])] if turn["content"] else [])]
        else:
            turn.setdefault(field, message.reasoning)


def _signed(blocks: JSON) -> JSON:
    details = [d for d in blocks.get("reasoning_details", ()) if d.get("signature") or "data" in d]
    return {**blocks, "fields": [], "reasoning_details": details}


def _echoed_fields(request: ModelRequest) -> set[str]:
    fields: set[str] = set()
    for message in request.messages:
        if blocks := message.native and message.native.get("blocks"):
            fields.update(key for key in ("reasoning_details", "extra_content") if blocks.get(key))
            fields.update(["extra_content"] if blocks.get("call_extras") else [])
            fields.update(blocks["fields"])
    return fields - set(request.reasoning_strategies or ())
