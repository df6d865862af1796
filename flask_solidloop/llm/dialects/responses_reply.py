"""Reads the Responses API. Deltas are only shown: the reply is made of the finished items."""

from __future__ import annotations

from base64 import b64decode
from collections.abc import Iterator
from typing import Literal

from flask_solidloop.llm.arguments import as_text
from flask_solidloop.llm.chat import HOSTED_FILES, Billing, Call, Finish, ProviderCall, Reply, Usage
from flask_solidloop.llm.dialect import JSON, OnText
from flask_solidloop.llm.dialects.fields import (
    citation,
    file_in_data_url,
    generated_file,
    reported_cost,
    tokens,
)
from flask_solidloop.llm.dialects.layout import (
    call_slot,
    file_slot,
    has_verbatim,
    text_slot,
    verbatim,
)
from flask_solidloop.llm.dialects.stop_reasons import finished
from flask_solidloop.llm.provider_errors import ProviderError, cut_off, reported_error
from flask_solidloop.llm.provider_tools import readable

_DELTAS: dict[str, Literal["content", "reasoning", "arguments"]] = {
    "response.output_text.delta": "content",
    "response.reasoning_text.delta": "reasoning",
    "response.reasoning_summary_text.delta": "reasoning",
    "response.function_call_arguments.delta": "arguments",
}
_ENDINGS = {"response.completed", "response.incomplete", "response.failed", "response.done"}
_INPUT_KEYS = ("action", "arguments", "code", "input", "name", "queries", "revised_prompt")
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
    reply = Reply(model=response.get("model"), usage=_usage(response))
    layout, content, reasoning, refusal, phase = [], [], [], [], None
    length, hosted = 0, {}
    for item in response["output"]:
        fields = {key: item[key] for key in ("id", "phase", "namespace") if item.get(key)}
        if item["type"] == "message":
            content.append(_joined(item.get("content"), "text"))
            refusal.append(_joined(item.get("content"), "refusal"))
            layout.append(text_slot(content[-1], fields))
            phase = item.get("phase")
            for part in item.get("content") or ():
                for note in part.get("annotations") or ():
                    reply.citations.append(citation(note, length))
                    if note.get("container_id") and note.get("file_id"):
                        hosted[note["file_id"]] = _hosted_file(note)
                length += len(part.get("text") or "")
                if not part.keys() & {"text", "refusal"}:
                    reply.provider_calls.append(ProviderCall(part["type"], output=as_text(part)))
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
            layout.append(_add_provider_call(reply, item))
    reply.content, reply.reasoning = "".join(content), "".join(reasoning)
    reply.refusal = "".join(refusal) or None
    is_needed = has_verbatim(layout) or any("namespace" in entry["fields"] for entry in layout)
    native = {"blocks": is_needed and layout, "phase": phase, HOSTED_FILES: [*hosted.values()]}
    reply.native = {key: value for key, value in native.items() if value} or None
    reason = (response.get("incomplete_details") or {}).get("reason")
    if response.get("status") == "incomplete":
        reason = reason or "length"
    return finished(reply, reason, unknown=Finish.LENGTH)


def _call(item: JSON) -> Call:
    return Call(item.get("call_id") or "", item.get("name") or "", as_text(item.get("arguments")))


def _joined(parts: list[JSON] | None, key: str) -> str:
    return "".join(part.get(key) or "" for part in parts or ())


def _add_provider_call(reply: Reply, item: JSON) -> JSON:
    """Add an item of one of the provider's own tools, or of an unknown kind. Returns its slot."""
    item = {key: value for key, value in item.items() if key != "created_by"}
    slot = verbatim(item)
    if item["type"] == "image_generation_call" and item.get("result"):
        data = b64decode(item.pop("result"))
        reply.files.append(generated_file(data, f"image/{item.get('output_format') or 'png'}"))
        slot = file_slot(reply.files[-1], {key: item.get(key) for key in ("type", "id", "status")})
    for number, output in enumerate(item.get("outputs") or ()):
        if file := file_in_data_url(output.get("url")):
            reply.files.append(file)
            item["outputs"][number] = {"type": "logs", "logs": f"[{file.media_type}]"}
    if "sources" in (item.get("action") or {}):  # The API gives kinds that it does not take back.
        action = {key: value for key, value in item["action"].items() if key != "sources"}
        slot = verbatim(item | {"action": action})
    given = {key: value for key, value in item.items() if key in _INPUT_KEYS}
    result = {key: value for key, value in item.items() if key not in _INPUT_KEYS}
    name = item["type"].removesuffix("_call")
    reply.provider_calls.append(ProviderCall(name, readable(given), readable(result)))
    return slot


def _hosted_file(note: JSON) -> JSON:
    path = ["containers", note["container_id"], "files", note["file_id"], "content"]
    return {"path": path, "name": note.get("filename")}


def _usage(response: JSON) -> Usage | None:
    if not (usage := response.get("usage")):
        return None
    return Usage(
        prompt=tokens(usage, "input_tokens"),
        completion=tokens(usage, "output_tokens"),
        cached=tokens(usage, "input_tokens_details", "cached_tokens"),
        cache_write=tokens(usage, "input_tokens_details", "cache_write_tokens"),
        billing=_billing(response),
    )


def _billing(response: JSON) -> Billing:
    tool_usage, items = response.get("tool_usage") or {}, response["output"]
    kinds = [item["type"] for item in items]
    # Opening a page, or looking in one, is free.
    actions = [item.get("action") or {} for item in items if item["type"] == "web_search_call"]
    searches = sum(action.get("type", "search") == "search" for action in actions)
    if "web_search" in tool_usage:
        searches = tokens(tool_usage, "web_search", "num_requests")
    image_model = None
    if tokens(tool_usage, "image_gen", "output_tokens"):
        tools = [tool for tool in response.get("tools") or () if tool["type"] == "image_generation"]
        model = next((tool.get("model") for tool in tools), None) or "gpt-image-1"
        image_model = model, tool_usage["image_gen"]
    has_unpriced_image = "image_generation_call" in kinds and not image_model
    return Billing(
        ("openai", "responses"),
        {"usage": response["usage"]},
        {"service_tier": response.get("service_tier")},
        web_searches=searches,
        file_searches=kinds.count("file_search_call"),
        cost=reported_cost(response["usage"]),
        image_model=image_model,
        is_incomplete=has_unpriced_image or "code_interpreter_call" in kinds,
    )
