"""Reads Anthropic's replies. A stream is first put together into the message that it spells."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Literal

from flask_solidloop.llm.arguments import as_text, parse_arguments
from flask_solidloop.llm.chat import Call, Reply, Usage
from flask_solidloop.llm.dialect import JSON, OnText
from flask_solidloop.llm.dialects.fields import tokens
from flask_solidloop.llm.dialects.layout import call_slot, has_verbatim, text_slot, verbatim
from flask_solidloop.llm.dialects.stop_reasons import finished
from flask_solidloop.llm.provider_errors import cut_off

_DELTAS: dict[str, tuple[str, Literal["content", "reasoning", "arguments"]]] = {
    "text_delta": ("text", "content"),
    "thinking_delta": ("thinking", "reasoning"),
    "input_json_delta": ("partial_json", "arguments"),
    "signature_delta": ("signature", "arguments"),
}


def read_stream(events: Iterator[JSON], on_text: OnText) -> Reply:
    message: JSON = {}
    usage: JSON = {}
    blocks: dict[int, JSON] = {}
    pieces: defaultdict[tuple[int, str], list[str]] = defaultdict(list)
    for event in events:
        match event.get("type"):
            case "content_block_delta" if event["delta"].get("type") in _DELTAS:
                key, kind = _DELTAS[event["delta"]["type"]]
                text = event["delta"].get(key) or ""
                pieces[event["index"], key].append(text)
                on_text(kind, text)
            case "content_block_delta" if event["delta"].get("type") == "compaction_delta":
                blocks[event["index"]] |= event["delta"] | {"type": "compaction"}
            case "content_block_start":
                block = blocks[event["index"]] = event["content_block"]
                on_text("reasoning", block.get("thinking") or "")
                on_text("content", block.get("text") or "")
                on_text("arguments", block.get("name") or "")
            case "message_start" | "message_delta":
                news = event.get("message") or event.get("delta") or {}
                message |= news
                counts = event.get("usage") or news.get("usage") or {}
                usage |= {key: count for key, count in counts.items() if count}
            case "message_stop":
                break
    else:
        if not message.get("stop_reason"):
            raise cut_off()
    for (index, key), texts in pieces.items():
        blocks[index][key] = (blocks[index].get(key) or "") + "".join(texts)
    return read_body(message | {"content": list(blocks.values()), "usage": usage})


def read_body(message: JSON) -> Reply:
    reason = message.get("stop_reason")
    reply = Reply(model=message.get("model"), usage=_usage(message.get("usage")))
    layout, content, reasoning = [], [], []
    for block in message["content"]:
        streamed = block.pop("partial_json", None)
        if block["type"] == "text":
            content.append(block.get("text") or "")
            layout.append(text_slot(content[-1], {}))
        elif block["type"] == "tool_use":
            # A call that the limit cut off still has an `input`, which looks whole.
            cut = reason in ("max_tokens", "refusal") and block is message["content"][-1]
            arguments = streamed or ("" if cut else as_text(block.get("input")))
            reply.tool_calls.append(Call(block.get("id") or "", block.get("name") or "", arguments))
            layout.append(call_slot({}))
        elif block["type"] == "thinking":
            reasoning.append(block.get("thinking") or "")
            if signature := block.get("signature"):
                signed = {"type": "thinking", "thinking": reasoning[-1], "signature": signature}
                layout.append(verbatim(signed))
        else:
            arguments_of_server_tool = (
                {"input": parse_arguments(streamed) or {}} if streamed else {}
            )
            layout.append(verbatim(block | arguments_of_server_tool))
    reply.content, reply.reasoning = "".join(content), "".join(reasoning)
    reply.native = {"blocks": layout} if has_verbatim(layout) else None
    return finished(reply, reason, (message.get("stop_details") or {}).get("explanation"))


def _usage(usage: JSON | None) -> Usage | None:
    if not usage:
        return None
    read = tokens(usage, "cache_read_input_tokens")
    written = tokens(usage, "cache_creation_input_tokens")
    prompt = tokens(usage, "input_tokens") + read + written
    return Usage(prompt, tokens(usage, "output_tokens"), read, written)
