"""Joins the pieces of streamed tool calls, whose `index` and `id` servers fill in many ways."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from flask_solidloop.llm.arguments import as_text, parse_arguments
from flask_solidloop.llm.dialect import JSON


@dataclass(slots=True)
class PartialCall:
    id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    extra: Any = None

    @property
    def arguments(self) -> str:
        return "".join(self.pieces)

    @property
    def is_whole(self) -> bool:
        ends = bool(self.pieces) and self.pieces[-1].rstrip().endswith(("}", "null"))
        return ends and (self.pieces == ["null"] or parse_arguments(self.arguments) is not None)

    def is_repeated_by(self, call_id: str, name: str, piece: str) -> bool:
        return (self.id, self.name) == (call_id, name) and self.is_whole and piece == self.arguments


class CallAssembler:
    def __init__(self) -> None:
        self.calls: list[PartialCall] = []
        self._by_index: dict[Any, PartialCall] = {}
        self._by_id: dict[str, PartialCall] = {}

    def add(self, delta: JSON, index: Any) -> str:
        """Take one piece, and return the text that it added."""
        function = delta.get("function") or {}
        call_id, name = str(delta.get("id") or ""), str(function.get("name") or "")
        piece = as_text(function.get("arguments"))
        call = self._by_id.get(call_id) if index is None else None
        call = call or self._by_index.get(index)
        # Some servers end by sending the whole call again. It must not run twice.
        if call and call_id and index is not None and call.is_repeated_by(call_id, name, piece):
            return ""
        if call is None or _starts_another(call, call_id, name, piece):
            call = PartialCall()
            self.calls.append(call)
        self._by_index[index] = self._by_index[None] = call
        call.id, call.name = call.id or call_id, call.name or name
        call.extra = delta.get("extra_content") or call.extra
        if call.id:
            self._by_id[call.id] = call
        if piece:
            call.pieces.append(piece)
        return piece or name


def _starts_another(call: PartialCall, call_id: str, name: str, piece: str) -> bool:
    if call_id and call.id and call_id != call.id:
        # Without a name, a fresh id may be just a server that mints one for every piece.
        return bool(name) or call.is_whole
    if not (name and call.name):
        return False
    if name != call.name:
        return call.is_whole or not call.pieces
    return call.is_whole and bool(piece.strip())
