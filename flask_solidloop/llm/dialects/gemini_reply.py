"""Reads Gemini's replies. A chunk of a stream has the shape of a whole one."""

from __future__ import annotations

from collections.abc import Iterator

from flask_solidloop.llm.arguments import as_text
from flask_solidloop.llm.chat import Call, Finish, Reply, Usage
from flask_solidloop.llm.dialect import DONE, JSON, OnText
from flask_solidloop.llm.dialects.fields import tokens
from flask_solidloop.llm.dialects.layout import call_slot, text_slot, verbatim
from flask_solidloop.llm.dialects.stop_reasons import finished
from flask_solidloop.llm.provider_errors import cut_off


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
            if (reason := candidate.get("finishReason")) and "UNSPECIFIED" not in reason:
                self.reason, self._explanation = reason, candidate.get("finishMessage")

    def reply(self) -> Reply:
        signed = any("thoughtSignature" in entry["fields"] for entry in self._layout)
        native = {
            "blocks": self._layout if signed else None,
            "unsigned": bool(self._calls) and not signed,
            "ids": any(call.id for call in self._calls),
        }
        reply = Reply(
            content="".join(self._content),
            reasoning="".join(self._reasoning),
            tool_calls=self._calls,
            usage=_usage(self._usage) if self._usage else None,
            model=self._model,
            native={key: value for key, value in native.items() if value} or None,
        )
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
        elif signed:
            self._layout.append(verbatim(part))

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


def _usage(usage: JSON) -> Usage:
    return Usage(
        prompt=tokens(usage, "promptTokenCount"),
        completion=tokens(usage, "candidatesTokenCount") + tokens(usage, "thoughtsTokenCount"),
        cached=tokens(usage, "cachedContentTokenCount"),
    )
