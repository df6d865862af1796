"""Tool names and call ids in a form that every provider accepts."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable

PORTABLE_ID = re.compile(r"[A-Za-z0-9_-]{1,40}")
SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")
"""The only form that some of Mistral's models take."""

_PORTABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")


class ToolNames:
    """Maps names such as `files/write` to portable ones, and back."""

    def __init__(self, names: Iterable[str]) -> None:
        names = list(names)
        # Portable names go first, so that a mapped one never takes their place.
        self._to_wire = {name: name for name in names if _PORTABLE_NAME.fullmatch(name)}
        self._from_wire = dict(self._to_wire)
        for name in names:
            self.to_wire(name)

    def to_wire(self, name: str) -> str:
        if name not in self._to_wire:
            stem = re.sub(r"[^A-Za-z0-9_-]|^(?=[0-9-])", "_", name) or "unnamed"
            wire = stem
            while len(wire) > 64 or wire in self._from_wire:
                wire = f"{stem[:54]}_{_digest(name + wire)}"
            self._to_wire[name], self._from_wire[wire] = wire, name
        return self._to_wire[name]

    def from_wire(self, name: str) -> str:
        return self._from_wire.get(name, name)


class CallIds:
    """Makes a history's ids unique. Each depends on those before it alone, so it never changes."""

    def __init__(self) -> None:
        self._used: set[str] = set()

    def claim(self, call_id: str, acceptable: bool) -> str:
        while not acceptable or call_id in self._used:
            call_id, acceptable = _digest(f"{len(self._used)} {call_id}"), True
        self._used.add(call_id)
        return call_id


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:9]
