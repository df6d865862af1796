"""Reads Gemini's replies. A chunk of a stream has the shape of a whole one."""

from __future__ import annotations

import re
from base64 import urlsafe_b64decode
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from flask_solidloop.content import Document, Image
from flask_solidloop.llm.arguments import as_text
from flask_solidloop.llm.chat import Billing, Call, Finish, ProviderCall, Reply, Usage
from flask_solidloop.llm.dialect import DONE, JSON, OnText
from flask_solidloop.llm.dialects.fields import generated_file, tokens
from flask_solidloop.llm.dialects.gemini_grounding import Grounding
from flask_solidloop.llm.dialects.layout import (
    call_slot,
    file_slot,
    has_verbatim,
    text_slot,
    verbatim,
)
from flask_solidloop.llm.dialects.stop_reasons import finished
from flask_solidloop.llm.provider_errors import cut_off
from flask_solidloop.llm.provider_tools import readable


def read_body(body: JSON) -> Reply:
    if not body.keys() & {"candidates", "promptFeedback", "usageMetadata"}:
        raise KeyError("candidates")
    ending = [DONE] if body.get("candidates") else []
    return read_stream(iter([body, *ending]), lambda kind, text: None)


def read_stream(events: Iterator[JSON], on_text: OnText) -> Reply:
    turn = _Turn(on_text)
    for event in events:
        if event is DONE:
            return turn.reply()
        turn.add(event)
    if not turn.reason:
        raise cut_off()
    return turn.reply()


class _Turn:
    def __init__(self, on_text: OnText) -> None:
        self.reason = ""
        self._explanation: str | None = None
        self._on_text = on_text
        self._content: list[str] = []
        self._reasoning: list[str] = []
        self._calls: list[Call] = []
        self._layout: list[JSON] = []
        self._files: list[Image | Document] = []
        self._ran: list[ProviderCall] = []
        self._grounding = Grounding()
        self._usage: JSON = {}
        self._model: str | None = None

    def add(self, chunk: JSON) -> None:
        self._model = chunk.get("modelVersion") or self._model
        self._usage |= chunk.get("usageMetadata") or {}
        feedback = chunk.get("promptFeedback") or {}
        if reason := feedback.get("blockReason"):
            self.reason = f"The prompt was blocked ({reason})"
            self._explanation = feedback.get("blockReasonMessage")
        for candidate in (chunk.get("candidates") or ())[:1]:
            if candidate.get("index"):
                continue
            for part in (candidate.get("content") or {}).get("parts") or ():
                self._add_part(part)
            self._grounding.add(candidate)
            if (reason := candidate.get("finishReason")) and "UNSPECIFIED" not in reason:
                self.reason, self._explanation = reason, candidate.get("finishMessage")

    def reply(self) -> Reply:
        signed = any("thoughtSignature" in entry["fields"] for entry in self._layout)
        native = {
            "blocks": self._layout if signed or has_verbatim(self._layout) else None,
            "unsigned": bool(self._calls) and not signed,
            "ids": any(call.id for call in self._calls),
        }
        reply = Reply(
            content="".join(self._content),
            reasoning="".join(self._reasoning),
            tool_calls=self._calls,
            usage=_usage(self._usage, self._billed_searches()) if self._usage else None,
            files=self._files,
            model=self._model,
            native={key: value for key, value in native.items() if value} or None,
        )
        known = {call.name for call in self._ran}
        reply.provider_calls = self._ran + [
            c for c in self._grounding.calls() if c.name not in known
        ]
        reply.citations = list(self._grounding.citations(reply.content))
        # Google keeps adding reasons, nearly all of them filters.
        return finished(reply, self.reason, self._explanation, unknown=Finish.REFUSED)

    def _add_part(self, part: JSON) -> None:
        signed = {"thoughtSignature": sign} if (sign := part.get("thoughtSignature")) else {}
        text = part.get("text") or ""
        if (function := part.get("functionCall")) is not None:
            arguments = as_text(function.get("args") or {})
            self._calls.append(
                Call(function.get("id") or "", function.get("name") or "", arguments)
            )
            self._layout.append(call_slot(signed))
            self._on_text("arguments", arguments)
        elif part.get("thought"):
            self._reasoning.append(text)
            self._layout += [verbatim(part)] if signed else []
            self._on_text("reasoning", text)
        elif "text" in part:
            self._add_text(text, signed)
        elif (inline := part.get("inlineData")) and inline.get("data"):
            file = generated_file(urlsafe_b64decode(inline["data"]), inline.get("mimeType") or "")
            self._files.append(file)
            self._layout.append(file_slot(file, signed))
        elif part:
            self._layout.append(verbatim(part))
            for kind in part.keys() - {"thoughtSignature", "thought", "partMetadata"}:
                self._add_provider_part(kind, part[kind])

    def _add_provider_part(self, kind: str, value: Any) -> None:
        if kind == "executableCode":
            self._ran.append(ProviderCall("code_execution", readable(value)))
        elif kind == "toolCall":
            name = str(value.get("toolType") or kind).lower().removesuffix("_web")
            self._ran.append(ProviderCall(name, readable(value.get("args"))))
            if name == "google_search":
                self._grounding.queries |= dict.fromkeys(
                    (value.get("args") or {}).get("queries") or ()
                )
        elif kind in ("codeExecutionResult", "toolResponse") and self._ran:
            self._ran[-1] = replace(self._ran[-1], output=readable(value.get("response", value)))
        else:
            self._ran.append(ProviderCall(kind, output=readable(value)))

    def _billed_searches(self) -> int:
        """Since Gemini 3 each query is billed. Before, each request that searched was."""
        queries = len(self._grounding.queries)
        return min(queries, 1) if re.search(r"gemini-[12]\b", self._model or "") else queries

    def _add_text(self, text: str, signed: JSON) -> None:
        """Streamed pieces make one part, whichever of them bore its signature."""
        last = self._layout[-1] if self._layout else None
        if last and last["slot"] == "text" and not (signed and last["fields"]):
            last["chars"] += len(text)
            last["fields"] |= signed
        elif text:
            self._layout.append(text_slot(text, signed))
        elif signed:
            self._layout.append(verbatim({"text": "", **signed}))
        self._content.append(text)
        self._on_text("content", text)


def _usage(usage: JSON, searches: int) -> Usage:
    tier = str(usage.get("serviceTier") or usage.get("trafficType")).lower().rpartition("_")[2]
    report = {"usageMetadata": usage}
    return Usage(
        prompt=tokens(usage, "promptTokenCount") + tokens(usage, "toolUsePromptTokenCount"),
        completion=tokens(usage, "candidatesTokenCount") + tokens(usage, "thoughtsTokenCount"),
        cached=tokens(usage, "cachedContentTokenCount"),
        billing=Billing(("google", "default"), report, {"service_tier": tier}, searches),
    )
