"""Writes a reply as each provider would, whole or as a stream."""

from __future__ import annotations

import re
from collections.abc import Iterator

import httpx

from flask_solidloop import exact_json
from flask_solidloop.llm.arguments import parse_arguments
from flask_solidloop.llm.chat import Finish, Reply, Usage
from flask_solidloop.llm.dialect import DONE, JSON

_SIGNATURE = "c2NyaXB0ZWQ="


def response_to(request: httpx.Request, body: JSON, reply: Reply) -> httpx.Response:
    """Write `reply` in the dialect that the request's path shows, so fallbacks are answered too."""
    path = request.url.path
    write = next((write for ending, write in _WRITERS.items() if path.endswith(ending)), None)
    if write is None:
        raise TypeError(f"No built-in dialect posts to {path}. Script an httpx.Response for it.")
    whole, events = write(reply, reply.usage or Usage(), reply.model or body.get("model"))
    if not (body.get("stream") or path.endswith((":streamGenerateContent", "-response-stream"))):
        headers = {"content-type": "application/json"}
        return httpx.Response(200, headers=headers, content=_json(whole))
    frames = (_frame(event) for event in events)
    return httpx.Response(200, headers={"content-type": "text/event-stream"}, content=frames)


def _frame(event: JSON) -> bytes:
    if event is DONE:
        return b"data: [DONE]\n\n"
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: ".encode() + _json(event) + b"\n\n"


def _json(value: JSON) -> bytes:
    """A lone surrogate becomes its JSON escape."""
    return exact_json.dumps(value).encode(errors="backslashreplace")


def _words(text: str) -> list[str]:
    return re.findall(r"\S+\s*|\s+", text)


def _openai(reply: Reply, usage: Usage, model: str | None) -> tuple[JSON, list[JSON]]:
    calls = [
        {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
        for c in reply.tool_calls
    ]
    reasons = {Finish.LENGTH: "length", Finish.REFUSED: "content_filter"}
    ending = {
        "index": 0,
        "finish_reason": reasons.get(reply.finish, "tool_calls" if calls else "stop"),
    }
    details = {"cached_tokens": usage.cached, "cache_write_tokens": usage.cache_write}
    counts = {"prompt_tokens": usage.prompt, "completion_tokens": usage.completion}
    envelope = {"model": model, "usage": counts | {"prompt_tokens_details": details}}
    message = {
        "role": "assistant",
        "content": reply.content,
        "reasoning_content": reply.reasoning,
        "refusal": reply.refusal,
        "tool_calls": calls,
    }
    deltas: list[JSON] = [
        *({"reasoning_content": word} for word in _words(reply.reasoning)),
        *({"content": word} for word in _words(reply.content)),
        *({"tool_calls": [{"index": index, **call}]} for index, call in enumerate(calls)),
    ]
    events = [{"choices": [{"index": 0, "delta": delta}]} for delta in deltas]
    last = envelope | {"choices": [ending | {"delta": {"refusal": reply.refusal}}]}
    return envelope | {"choices": [ending | {"message": message}]}, [*events, last, DONE]


def _anthropic(reply: Reply, usage: Usage, model: str | None) -> tuple[JSON, list[JSON]]:
    blocks: list[JSON] = []
    events: list[JSON] = [{"type": "message_start", "message": {"model": model, "content": []}}]

    def add(block: JSON, key: str, kind: str, text: str) -> None:
        at = {"index": len(blocks)}
        start = {**block, "input": {}} if "input" in block else {**block, key: ""}
        events.append({"type": "content_block_start", **at, "content_block": start})
        for word in _words(text):
            events.append({"type": "content_block_delta", **at, "delta": {"type": kind, key: word}})
        events.append({"type": "content_block_stop", **at})
        blocks.append(block)

    if reply.reasoning:
        thought = {"type": "thinking", "thinking": reply.reasoning, "signature": _SIGNATURE}
        add(thought, "thinking", "thinking_delta", reply.reasoning)
    if reply.content:
        add({"type": "text", "text": reply.content}, "text", "text_delta", reply.content)
    for c in reply.tool_calls:
        use = {"type": "tool_use", "id": c.id, "name": c.name, "input": _parsed(c.arguments)}
        add(use, "partial_json", "input_json_delta", c.arguments)
    reasons = {Finish.LENGTH: "max_tokens", Finish.REFUSED: "refusal"}
    ending = {
        "stop_reason": reasons.get(reply.finish, "tool_use" if reply.tool_calls else "end_turn"),
        "stop_details": reply.refusal and {"type": "refusal", "explanation": reply.refusal},
    }
    counts = {
        "input_tokens": usage.prompt - usage.cached - usage.cache_write,
        "output_tokens": usage.completion,
        "cache_read_input_tokens": usage.cached,
        "cache_creation_input_tokens": usage.cache_write,
    }
    events += [
        {"type": "message_delta", "delta": ending, "usage": counts},
        {"type": "message_stop"},
    ]
    return {"type": "message", "model": model, "content": blocks, "usage": counts, **ending}, events


def _gemini(reply: Reply, usage: Usage, model: str | None) -> tuple[JSON, list[JSON]]:
    parts: list[JSON] = [{"text": word, "thought": True} for word in _words(reply.reasoning)]
    answer: list[JSON] = [
        {"functionCall": {"id": c.id, "name": c.name, "args": _parsed(c.arguments)}}
        for c in reply.tool_calls
    ]
    texts: list[JSON] = [{"text": word} for word in _words(reply.content)]
    if reply.reasoning and (answer or texts):
        (answer or texts)[0]["thoughtSignature"] = _SIGNATURE
    parts += texts + answer
    reasons = {Finish.LENGTH: "MAX_TOKENS", Finish.REFUSED: "SAFETY"}
    ending = {"finishReason": reasons.get(reply.finish, "STOP"), "finishMessage": reply.refusal}
    counts = {
        "promptTokenCount": usage.prompt,
        "candidatesTokenCount": usage.completion,
        "cachedContentTokenCount": usage.cached,
    }
    envelope = {"modelVersion": model, "usageMetadata": counts}
    whole = envelope | {"candidates": [{"content": {"role": "model", "parts": parts}, **ending}]}
    events = [{"candidates": [{"content": {"role": "model", "parts": [part]}}]} for part in parts]
    return whole, [*events, envelope | {"candidates": [ending]}]


def _responses(reply: Reply, usage: Usage, model: str | None) -> tuple[JSON, list[JSON]]:
    items, events = [], []
    for index, (item, kind, text) in enumerate(_response_items(reply)):
        items.append(item | {"id": f"item_{usage.prompt}_{index}"})
        at = {"output_index": index}
        events += [{"type": f"response.{kind}.delta", **at, "delta": w} for w in _words(text)]
        events.append({"type": "response.output_item.done", **at, "item": items[-1]})
    reason = {Finish.LENGTH: "max_output_tokens", Finish.REFUSED: "content_filter"}.get(
        reply.finish
    )
    status = "incomplete" if reason else "completed"
    details = {"cached_tokens": usage.cached, "cache_write_tokens": usage.cache_write}
    counts = {"input_tokens": usage.prompt, "output_tokens": usage.completion}
    whole = {
        "model": model,
        "status": status,
        "incomplete_details": reason and {"reason": reason},
        "output": items,
        "usage": counts | {"input_tokens_details": details},
    }
    return whole, [*events, {"type": f"response.{status}", "response": whole}]


def _response_items(reply: Reply) -> Iterator[tuple[JSON, str, str]]:
    if reply.reasoning:
        summary = [{"type": "summary_text", "text": reply.reasoning}]
        thought = {"type": "reasoning", "summary": summary, "encrypted_content": _SIGNATURE}
        yield thought, "reasoning_summary_text", reply.reasoning
    message: JSON = {"type": "message", "role": "assistant"}
    if reply.content:
        part = {"type": "output_text", "text": reply.content}
        yield message | {"content": [part]}, "output_text", reply.content
    if reply.refusal:
        part = {"type": "refusal", "refusal": reply.refusal}
        yield message | {"content": [part]}, "refusal", reply.refusal
    for c in reply.tool_calls:
        call = {"type": "function_call", "call_id": c.id, "name": c.name, "arguments": c.arguments}
        yield call, "function_call_arguments", c.arguments


def _parsed(arguments: str) -> JSON | str:
    """Arguments that are not JSON go as they are, so that the call fails as it was meant to."""
    parsed = parse_arguments(arguments)
    return arguments if parsed is None else parsed


_WRITERS = {
    "/chat/completions": _openai,
    "/messages": _anthropic,
    "/invoke": _anthropic,
    "/invoke-with-response-stream": _anthropic,
    ":rawPredict": _anthropic,
    ":streamRawPredict": _anthropic,
    "/responses": _responses,
    ":generateContent": _gemini,
    ":streamGenerateContent": _gemini,
}
