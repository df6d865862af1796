"""A server's tool, as it is offered to a model."""

from __future__ import annotations

import hashlib
import re
from dataclasses import dataclass, field

from flask_solidloop.content import storable
from flask_solidloop.mcp.protocol import Json, member

_LONGEST_NAME = 64
_UNUSABLE = re.compile(r"[^A-Za-z0-9_-]")


@dataclass(frozen=True, slots=True)
class OfferedTool:
    name: str
    """What the model calls it."""
    remote_name: str
    """What the server calls it."""
    description: str = ""
    input_schema: Json = field(default_factory=dict)
    annotations: Json = field(default_factory=dict)

    @property
    def is_repeatable(self) -> bool:
        return any(self.annotations.get(key) is True for key in ("readOnlyHint", "idempotentHint"))


def offered(listed: Json, prefix: str) -> OfferedTool:
    description = listed.get("description") or listed.get("title") or ""
    return OfferedTool(
        name=_model_name(prefix + ("_" if prefix[-1:].isalnum() else "") + listed["name"]),
        remote_name=listed["name"],
        description=storable(str(description)),
        input_schema=member(listed, "inputSchema") or {"type": "object", "properties": {}},
        annotations=member(listed, "annotations"),
    )


def _model_name(name: str) -> str:
    """MCP allows dots, slashes and 128 characters in a name; model providers do not."""
    usable = _UNUSABLE.sub("_", name)
    if len(name) <= _LONGEST_NAME and name.isascii():
        return usable
    digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:8]
    return f"{usable[: _LONGEST_NAME - 9]}_{digest}"
