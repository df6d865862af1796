"""Reads Anthropic's replies. A stream is first put together into the message that it spells."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

from flask_solidloop.llm.arguments import as_text, parse_arguments
from flask_solidloop.llm.chat import (
    HOSTED_FILES,
    Billing,
    Call,
    Citation,
    ProviderCall,
    Reply,
    Usage,
)
from flask_solidloop.llm.dialect import JSON, OnText
from flask_solidloop.llm.dialects.fields import reported_cost, tokens
from flask_solidloop.llm.dialects.layout import call_slot, text_slot, verbatim
from flask_solidloop.llm.dialects.stop_reasons import finished
from flask_solidloop.llm.provider_errors import cut_off
from flask_solidloop.llm.provider_tools import readable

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
    cited: defaultdict[int, list[JSON]] = defaultdict(list)
    for event in events:
        match event.get("type"):
            case "content_block_delta" if event["delta"].get("type") in _DELTAS:
                key, kind = _DELTAS[event["delta"]["type"]]
                text = event["delta"].get(key) or ""
                pieces[event["index"], key].append(text)
                on_text(kind, text)
            case "content_block_delta" if event["delta"].get("type") == "compaction_delta":
                blocks[event["index"]] |= event["delta"] | {"type": "compaction"}
            case "content_block_delta" if event["delta"].get("type") == "citations_delta":
                cited[event["index"]].append(event["delta"]["citation"])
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
    for index, citations in cited.items():
        blocks[index]["citations"] = (blocks[index].get("citations") or []) + citations
    return read_body(message | {"content": list(blocks.values()), "usage": usage})


def read_body(message: JSON) -> Reply:
    reason = message.get("stop_reason")
    reply = Reply(model=message.get("model"), usage=_usage(message.get("usage")))
    layout, content, reasoning, length = [], [], [], 0
    for block in message["content"]:
        streamed = block.pop("partial_json", None)
        if block["type"] == "text":
            content.append(block.get("text") or "")
            start, length = length, length + len(content[-1])
            citations = block.get("citations") or []
            reply.citations += (_citation(each, start, length) for each in citations)
            # Others point at a document by its place in the prompt, which a compaction changes.
            signed_citations = [each for each in citations if each.get("encrypted_index")]
            fields = {"citations": signed_citations} if signed_citations else {}
            layout.append(text_slot(content[-1], fields))
        elif block["type"] == "tool_use":
            # A call that the limit cut off still has an `input`, which looks whole.
            cut = reason in ("max_tokens", "refusal") and block is message["content"][-1]
            arguments = streamed or ("" if cut else as_text(block.get("input")))
            reply.tool_calls.append(Call(block.get("id") or "", block.get("name") or "", arguments))
            is_direct = (block.get("caller") or {}).get("type") in (None, "direct")
            layout.append(call_slot({} if is_direct else {"caller": block["caller"]}))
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
    blocks = [entry["fields"] for entry in layout if entry["slot"] is None]
    reply.provider_calls = _provider_calls(blocks)
    native = {
        "blocks": layout if any(entry["fields"] for entry in layout) else None,
        "container": message.get("container"),
        HOSTED_FILES: list(_hosted_files(blocks)),
    }
    reply.native = {key: value for key, value in native.items() if value} or None
    return finished(reply, reason, (message.get("stop_details") or {}).get("explanation"))


def _citation(cited: JSON, start: int, end: int) -> Citation:
    source = cited.get("url") or cited.get("source")
    title = cited.get("title") or cited.get("document_title")
    return Citation(source, title, cited.get("cited_text"), cited.get("file_id"), start, end)


def _provider_calls(blocks: list[JSON]) -> list[ProviderCall]:
    """Pair each use of a server's tool with its result, which may be in another turn."""
    calls: dict[object, ProviderCall] = {}
    for number, block in enumerate(blocks):
        kind, used = block["type"], block.get("tool_use_id")
        if kind.endswith("tool_use"):
            name = block.get("name") or kind
            calls[block.get("id")] = ProviderCall(name, readable(block.get("input")), None)
        elif used:
            call = calls.get(used) or ProviderCall(kind.removesuffix("_tool_result"))
            calls[used] = replace(call, output=readable(block.get("content")))
        elif kind not in ("thinking", "redacted_thinking"):
            calls[number] = ProviderCall(kind, output=readable(block))
    return list(calls.values())


def _hosted_files(blocks: list[JSON]) -> Iterator[JSON]:
    for block in blocks:
        result = block.get("content")
        outputs = result.get("content") if isinstance(result, dict) else None
        for output in outputs if isinstance(outputs, list) else ():
            if output.get("file_id"):
                yield {"path": ["files", output["file_id"], "content"]}


def _usage(usage: JSON | None) -> Usage | None:
    if not usage:
        return None
    # The tokens of the server's own compactions are left out of the totals.
    parts = [usage, *(i for i in usage.get("iterations") or () if i.get("type") == "compaction")]
    fresh, read, written, output = (
        sum(tokens(part, f"{key}_tokens") for part in parts)
        for key in ("input", "cache_read_input", "cache_creation_input", "output")
    )
    billing = Billing(
        ("anthropic", "default"),
        {"usage": usage},
        {key: usage.get(key) for key in ("service_tier", "speed")},
        web_searches=tokens(usage, "server_tool_use", "web_search_requests"),
        cost=reported_cost(usage),
    )
    return Usage(fresh + read + written, output, read, written, billing)
