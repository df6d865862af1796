"""Reads the Responses API. Deltas are only shown: the reply is made of the finished items."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal

from flask_solidloop.llm.arguments import as_text
from flask_solidloop.llm.chat import Call, Finish, Reply, Usage
from flask_solidloop.llm.dialect import JSON, OnText
from flask_solidloop.llm.dialects.fields import tokens
from flask_solidloop.llm.dialects.layout import call_slot, has_verbatim, text_slot, verbatim
from flask_solidloop.llm.dialects.stop_reasons import finished
from flask_solidloop.llm.provider_errors import ProviderError, cut_off, reported_error

_DELTAS: dict[str, Literal["content", "reasoning", "arguments"]] = {
    "response.output_text.delta": "content",
    "response.reasoning_text.delta": "reasoning",
    "response.reasoning_summary_text.delta": "reasoning",
    "response.function_call_arguments.delta": "arguments",
}
_ENDINGS = {"response.completed", "response.incomplete", "response.failed", "response.done"}
_REASONING_KEYS = ("type", "id", "summary", "content", "encrypted_content")


def read_stream(events: Iterator[JSON], on_text: OnText) -> Reply:
    done: list[JSON] = []
    for event in events:
        kind = event.get("type", "")
        if kind in _DELTAS:
            on_text(_DELTAS[kind], event.get("delta") or "")
        elif kind == "response.output_item.done":
            done.append(event)
        elif kind in _ENDINGS:
            # Items may finish out of order. One that the limit cut off may never finish.
            done.sort(key=lambda event: event.get("output_index") or 0)
            items, listed = [event["item"] for event in done], event["response"].get("output") or []
            output = items if len(items) >= len(listed) else listed
            return read_body(
                {"status": kind.partition(".")[2], **event["response"], "output": output}
            )
    raise cut_off()


def read_body(response: JSON) -> Reply:
    if response.get("error") or response.get("status") in ("failed", "cancelled"):
        raise reported_error(response.get("error") or f"The response is {response['status']}.")
    if response.get("status") in ("queued", "in_progress"):
        if response.get("background"):
            raise ProviderError(
                f"The response {response.get('id')} runs in the background, where nothing fetches "
                "it. Remove background from params, or pass stream=True."
            )
        raise cut_off()
    reply = Reply(model=response.get("model"), usage=_usage(response.get("usage")))
    layout, content, reasoning, refusal, phase = [], [], [], [], None
    for item in response["output"]:
        fields = {key: item[key] for key in ("id", "phase") if item.get(key)}
        if item["type"] == "message":
            content.append(_joined(item.get("content"), "text"))
            refusal.append(_joined(item.get("content"), "refusal"))
            layout.append(text_slot(content[-1], fields))
            phase = item.get("phase")
        elif item["type"] == "function_call":
            reply.tool_calls.append(_call(item))
            layout.append(call_slot(fields))
        elif item["type"] == "reasoning":
            reasoning += [
                _joined(item.get("summary"), "text"),
                _joined(item.get("content"), "text"),
            ]
            # With neither of these it is a bare reference to what the provider did not store.
            if item.get("encrypted_content") or item.get("content"):
                kept = {key: item[key] for key in _REASONING_KEYS if item.get(key)}
                layout.append(verbatim(kept | {"summary": item.get("summary") or []}))
        else:
            layout.append(verbatim(item))
    reply.content, reply.reasoning = "".join(content), "".join(reasoning)
    reply.refusal = "".join(refusal) or None
    native = {"blocks": layout if has_verbatim(layout) else None, "phase": phase}
    reply.native = {key: value for key, value in native.items() if value} or None
    reason = (response.get("incomplete_details") or {}).get("reason")
    if response.get("status") == "incomplete":
        reason = reason or "length"
    return finished(reply, reason, unknown=Finish.LENGTH)


def _call(item: JSON) -> Call:
    return Call(item.get("call_id") or "", item.get("name") or "", as_text(item.get("arguments")))


def _joined(parts: list[JSON] | None, key: str) -> str:
    return "".join(part.get(key) or "" for part in parts or ())


def _usage(usage: JSON | None) -> Usage | None:
    if not usage:
        return None
    return Usage(
        prompt=tokens(usage, "input_tokens"),
        completion=tokens(usage, "output_tokens"),
        cached=tokens(usage, "input_tokens_details", "cached_tokens"),
        cache_write=tokens(usage, "input_tokens_details", "cache_write_tokens"),
    )
