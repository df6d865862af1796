"""Anthropic's Messages API."""

from __future__ import annotations

import re
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from flask_solidloop.content import Content, Image, Part, parts_of
from flask_solidloop.llm.arguments import parse_arguments
from flask_solidloop.llm.chat import Call, ChatMessage, ModelRequest, Reply
from flask_solidloop.llm.dialect import JSON, Dialect, OnText, Target
from flask_solidloop.llm.dialects import anthropic_reply
from flask_solidloop.llm.dialects.anthropic_schema import narrowed
from flask_solidloop.llm.dialects.fields import tokens
from flask_solidloop.llm.dialects.layout import laid_out

DEFAULT_MAX_TOKENS = 16_384
"""The API demands a limit. This one, plus any thinking budget, is for a model that is not known."""

_CLAUDE_VERSION = re.compile(r"claude-[a-z]+-(\d{1,2})(?:[-.](\d{1,2}))?(?!\d)")


class Anthropic(Dialect):
    name = "anthropic"
    base_url = "https://api.anthropic.com"
    base_url_variable = "ANTHROPIC_BASE_URL"
    key_variables = ("ANTHROPIC_API_KEY",)
    structured_output = True

    def url(self, target: Target) -> str:
        return target.base_url.removesuffix("/messages").removesuffix("/v1") + "/v1/messages"

    def headers(self, target: Target, api_key: str | None) -> dict[str, str]:
        return {"anthropic-version": "2023-06-01"} | ({"x-api-key": api_key} if api_key else {})

    def encode(self, request: ModelRequest, target: Target) -> JSON:
        limit = _max_tokens(target.model, request)
        body: JSON = {"model": target.model, "stream": target.stream, "max_tokens": limit}
        if "no_cache_control" not in request.quirks:
            # At the top level the breakpoint moves by itself, and no earlier message changes.
            body["cache_control"] = {"type": "ephemeral"}
        if request.system and not request.system.isspace():
            body["system"] = request.system
        if request.tools:
            body["tools"] = [
                {"name": t.name, "description": t.description, "input_schema": t.input_schema}
                for t in request.tools
            ]
        if "cache_control" in body:
            _add_shared_breakpoints(body, request.params)
        if request.output_schema is not None:
            schema = narrowed(request.output_schema)
            body["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
        if container := _container(request):
            body["container"] = container
        body["messages"] = _messages(request.messages)
        return body

    def decode(self, body: JSON) -> Reply:
        return anthropic_reply.read_body(body)

    def decode_stream(self, events: Iterator[JSON], on_text: OnText) -> Reply:
        return anthropic_reply.read_stream(events, on_text)

    def learn(self, refusal: str, request: ModelRequest) -> str | None:
        if "max_tokens" in refusal and "max_tokens" not in request.params:
            return "low_max_tokens"
        if "container" in refusal.lower() and _container(request):
            return f"no_container {_last_container(request)['id']}"
        return "no_cache_control" if "cache_control" in refusal else None


def _max_tokens(model: str, request: ModelRequest) -> int:
    """All that the model may write. Before version 4.5 that had to fit beside the prompt."""
    found = _CLAUDE_VERSION.search(model)
    version = (int(found[1]), int(found[2] or 0)) if found else (0, 0)
    if version >= (4, 5) and "low_max_tokens" not in request.quirks:
        return 64_000 if version == (4, 5) else 128_000
    return DEFAULT_MAX_TOKENS + tokens(request.params, "thinking", "budget_tokens")


def _container(request: ModelRequest) -> str | JSON | None:
    """The container in which the provider last ran code, so that its files are still there."""
    last = _last_container(request)
    if (
        not last
        or not request.params.get("tools")
        or f"no_container {last['id']}" in request.quirks
    ):
        return None
    if last.get("expires_at") and datetime.fromisoformat(last["expires_at"]) < datetime.now(UTC):
        return None
    return {"id": last["id"]} if isinstance(request.params.get("container"), dict) else last["id"]


def _last_container(request: ModelRequest) -> Any:
    natives = (message.native for message in reversed(request.messages) if message.native)
    return next((native["container"] for native in natives if "container" in native), None)


def _add_shared_breakpoints(body: JSON, params: JSON) -> None:
    """The cache holds only prefixes that end at a breakpoint. Other loops share these two."""
    if (chosen := params.get("cache_control", {})) is None:
        return
    # All have one lifetime, since a shorter one may not come before a longer.
    marker = {"cache_control": body["cache_control"] | chosen}
    if "tools" in body:
        body["tools"][-1] |= marker
    if "system" in body and "system" not in params:
        body["system"] = [{"type": "text", "text": body["system"], **marker}]


def _messages(history: list[ChatMessage]) -> list[JSON]:
    """Neighbours of one role are joined: a turn's results must arrive together."""
    messages: list[JSON] = []
    for message in history:
        if message.role == "assistant":
            role, blocks = "assistant", list(_assistant(message))
        elif message.answers is not None:
            role, blocks = "user", [_result(message, message.answers)]
        else:
            role, blocks = "user", _blocks(message.content)
        if messages and messages[-1]["role"] == role:
            messages[-1]["content"] += blocks
        elif blocks:
            messages.append({"role": role, "content": blocks})
    return messages


def _assistant(message: ChatMessage) -> Iterator[JSON]:
    for held, fields in laid_out(message):
        if held is None:
            yield fields
        elif isinstance(held, Call):
            arguments = parse_arguments(held.arguments)
            yield {
                "type": "tool_use",
                "id": held.id,
                "name": held.name,
                "input": arguments,
            } | fields
        elif isinstance(held, str):
            yield from (block | fields for block in _blocks(held))


def _result(message: ChatMessage, call: Call) -> JSON:
    result: JSON = {"type": "tool_result", "tool_use_id": call.id}
    # An error result is refused when it is empty.
    if content := _blocks(message.content) or _blocks("Error" if message.is_error else ""):
        result["content"] = content
    if message.is_error:
        result["is_error"] = True
    return result


def _blocks(content: Content) -> list[JSON]:
    return [_block(p) for p in parts_of(content) if not isinstance(p, str) or p.strip()]


def _block(part: Part) -> JSON:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    source = {"type": "base64", "media_type": part.media_type, "data": part.base64}
    if isinstance(part, Image):
        return {"type": "image", "source": source}
    return {"type": "document", "source": source} | ({"title": part.name} if part.name else {})
