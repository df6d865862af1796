"""Joins the pieces of streamed tool calls, whose `index` and `id` servers fill in many ways."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any

from flask_solidloop.llm.arguments import as_text, parse_arguments
from flask_solidloop.llm.dialect import JSON

_STRUCTURE = re.compile(r'\\.?|["{}]', re.S)


@dataclass(slots=True)
class PartialCall:
    """Reads each piece once, and parses the arguments only when their outermost brace closes."""

    id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    extra: Any = None
    _length: int = 0
    _depth: int = 0
    _is_in_string: bool = False
    _ends_in_backslash: bool = False
    _is_object: bool | None = None
    """`None` until the outermost brace has closed."""

    @property
    def arguments(self) -> str:
        return "".join(self.pieces)

    @property
    def is_whole(self) -> bool:
        return bool(self._is_object) or self.pieces == ["null"]

    def append(self, piece: str) -> None:
        self.pieces.append(piece)
        self._length += len(piece)
        if self._is_object is not None:
            self._is_object &= piece.isspace()
        elif self._closes_object(piece):
            self._is_object = parse_arguments(self.arguments) is not None

    def is_repeated_by(self, call_id: str, name: str, piece: str) -> bool:
        is_alike = (self.id, self.name, self._length) == (call_id, name, len(piece))
        return is_alike and self.is_whole and piece == self.arguments

    def _closes_object(self, piece: str) -> bool:
        marks = _STRUCTURE.findall(piece, self._ends_in_backslash)
        self._ends_in_backslash = marks[-1:] == ["\\"]
        for mark in marks:
            if mark == '"':
                self._is_in_string = not self._is_in_string
            elif mark in "{}" and not self._is_in_string:
                self._depth += 1 if mark == "{" else -1
                if self._depth <= 0:
                    return True
        return False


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
            call.append(piece)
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
