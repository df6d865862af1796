"""Reads chat completions. A reply that came in one piece is read as a stream of one chunk."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from flask_solidloop.content import Document, Image
from flask_solidloop.llm.arguments import as_text
from flask_solidloop.llm.chat import Billing, Call, Citation, ProviderCall, Reply, Usage
from flask_solidloop.llm.dialect import DONE, JSON, OnText
from flask_solidloop.llm.dialects.fields import citation, file_in_data_url, reported_cost, tokens
from flask_solidloop.llm.dialects.openai_calls import CallAssembler
from flask_solidloop.llm.dialects.stop_reasons import finished
from flask_solidloop.llm.provider_errors import cut_off, reported_error
from flask_solidloop.llm.provider_tools import readable

THINKING_PARTS = "thinking_parts"
"""Stands in a turn's `fields` for Mistral's way: typed parts inside `content`."""

_CACHED_ELSEWHERE = (
    "cached_tokens",
    "num_cached_tokens",
    "prompt_cache_hit_tokens",
    "cache_read_input_tokens",
)


def read_body(body: JSON) -> Reply:
    if not isinstance(body["choices"], list) or not body["choices"]:
        raise cut_off()
    turn = _Turn(lambda kind, text: None)
    turn.add(body, "message")
    return turn.reply()


def read_stream(events: Iterator[JSON], on_text: OnText) -> Reply:
    turn = _Turn(on_text)
    for event in events:
        if event is DONE:
            return turn.reply()
        turn.add(event, "delta")
    if not turn.finish_reason:
        raise cut_off()
    return turn.reply()


class _Turn:
    def __init__(self, on_text: OnText) -> None:
        self.finish_reason = ""
        self._on_text = on_text
        self._content: list[str] = []
        self._reasoning: list[str] = []
        self._refusal: list[str] = []
        self._calls = CallAssembler()
        self._field: str | None = None
        self._details: list[tuple[JSON, list[str]]] = []
        self._extra: Any = None
        self._usage: JSON | None = None
        self._model: str | None = None
        self._has_choice = False
        self._service_tier: str | None = None
        self._files: list[Image | Document] = []
        self._ran: list[ProviderCall] = []
        self._citations: list[Citation] = []
        self._sources: list[Any] = []

    def add(self, chunk: JSON, key: str) -> None:
        self._model = chunk.get("model") or self._model
        self._usage = chunk.get("usage") or (chunk.get("x_groq") or {}).get("usage") or self._usage
        self._service_tier = chunk.get("service_tier") or self._service_tier
        # Perplexity repeats its whole list of sources in each chunk.
        self._sources = chunk.get("search_results") or chunk.get("citations") or self._sources
        for choice in chunk.get("choices") or ():
            if choice.get("index") and key == "delta":
                continue
            self._has_choice = True
            self.finish_reason = choice.get("finish_reason") or self.finish_reason
            if choice.get("error"):
                raise reported_error(choice["error"])
            self._add_delta(choice[key] if key == "message" else choice.get(key) or {}, key)
            break

    def reply(self) -> Reply:
        if not self._has_choice:
            raise cut_off()
        in_details = (piece for _, pieces in self._details for piece in pieces)
        reply = Reply(
            content="".join(self._content),
            reasoning="".join(self._reasoning or in_details),
            tool_calls=[Call(call.id, call.name, call.arguments) for call in self._calls.calls],
            refusal="".join(self._refusal) or None,
            usage=_usage(self._usage, self._service_tier) if self._usage else None,
            files=self._files,
            provider_calls=self._ran,
            citations=self._citations
            or [citation(s if isinstance(s, dict) else {"url": s}) for s in self._sources],
            model=self._model,
            native={"blocks": blocks} if (blocks := self._blocks()) else None,
        )
        return finished(reply, self.finish_reason)

    def _add_delta(self, delta: JSON, key: str) -> None:
        for field in ("reasoning_content", "reasoning"):
            if (text := delta.get(field)) and isinstance(text, str):
                self._add_reasoning_text(field, text)
                break
        for detail in delta.get("reasoning_details") or ():
            self._add_detail(detail, merge=key == "delta")
        if content := delta.get("content"):
            self._add_content(content)
        if refusal := delta.get("refusal"):
            self._refusal.append(refusal)
        for note in delta.get("annotations") or ():
            if isinstance(fields := note.get(note.get("type")), dict):
                self._add_annotation(note["type"], fields)
        for image in delta.get("images") or ():
            self._add_other_part(image)
        for tool in delta.get("executed_tools") or ():  # Groq's own tools.
            if tool.get("output") is not None:
                given, output = readable(tool.get("arguments")), readable(tool["output"])
                self._ran.append(ProviderCall(tool.get("type") or "tool", given, output))
        if audio := delta.get("audio"):
            self._add_other_part({"type": "audio", **audio})
        self._extra = delta.get("extra_content") or self._extra
        for position, call in enumerate(delta.get("tool_calls") or ()):
            index = call.get("index") if key == "delta" else position
            self._on_text("arguments", self._calls.add(call, index))

    def _add_content(self, content: str | list[JSON]) -> None:
        if isinstance(content, str):
            self._content.append(content)
            self._on_text("content", content)
            return
        for part in content:
            if part.get("type") == "thinking":
                thought = part.get("thinking") or ""
                if not isinstance(thought, str):
                    thought = "".join(piece.get("text") or "" for piece in thought)
                self._add_reasoning_text(THINKING_PARTS, thought)
            elif "text" in part:
                self._add_content(part["text"] or "")
            else:
                self._add_other_part(part)

    def _add_annotation(self, kind: str, fields: JSON) -> None:
        if kind.endswith("citation"):
            self._citations.append(citation(fields))
        else:
            self._ran.append(ProviderCall(kind, output=readable(fields)))

    def _add_other_part(self, part: JSON) -> None:
        image = part.get("image_url")
        if file := file_in_data_url(image.get("url") if isinstance(image, dict) else image):
            self._files.append(file)
        else:
            self._ran.append(ProviderCall(str(part.get("type")), output=as_text(part)))

    def _add_reasoning_text(self, field: str, text: str) -> None:
        self._field = field
        self._reasoning.append(text)
        self._on_text("reasoning", text)

    def _add_detail(self, detail: JSON, merge: bool) -> None:
        """Pieces of one detail share an index, but so may a summary and its encrypted twin."""
        last, pieces = self._details[-1] if self._details else ({}, [])
        same = all(last.get(key) == detail.get(key) for key in ("type", "index"))
        if not (merge and last and same) or "data" in detail or last.get("signature"):
            last, pieces = {}, []
            self._details.append((last, pieces))
        last.update({key: value for key, value in detail.items() if value or key not in last})
        if text := detail.get("text") or detail.get("summary"):
            pieces.append(text)
            if not self._reasoning:
                self._on_text("reasoning", text)

    def _blocks(self) -> JSON:
        details = [
            detail | {"summary" if detail.get("summary") else "text": "".join(pieces)}
            if pieces
            else detail
            for detail, pieces in self._details
        ]
        # OpenRouter's `reasoning` only repeats its details.
        repeated = self._field == "reasoning" and details
        extras = [call.extra for call in self._calls.calls]
        blocks = {
            "fields": [self._field] if self._field and not repeated else None,
            "reasoning_details": details,
            "extra_content": self._extra,
            "call_extras": extras if any(extras) else None,
        }
        return {key: value for key, value in blocks.items() if value}


def _usage(usage: JSON, service_tier: str | None) -> Usage:
    prompt = tokens(usage, "prompt_tokens")
    # Gemini and xAI leave reasoning out of `completion_tokens`, and bill for it.
    rest = tokens(usage, "total_tokens") - prompt if prompt else 0
    return Usage(
        prompt=prompt,
        completion=max(tokens(usage, "completion_tokens"), rest),
        cached=tokens(usage, "prompt_tokens_details", "cached_tokens")
        or max(tokens(usage, key) for key in _CACHED_ELSEWHERE),
        cache_write=tokens(usage, "prompt_tokens_details", "cache_write_tokens")
        or tokens(usage, "cache_creation_input_tokens"),
        billing=Billing(
            ("openai", "chat"),
            {"usage": usage},
            {"service_tier": service_tier},
            web_searches=tokens(usage, "server_tool_use_details", "web_search_requests"),
            cost=reported_cost(usage),
        ),
    )
