"""A server's tool, as it is offered to a model."""

from __future__ import annotations

from dataclasses import dataclass, field

from flask_solidloop.content import storable
from flask_solidloop.mcp.protocol import Json, member
from flask_solidloop.mcp.schema_walk import decode_strings

DEFERRED_KEY = "dev.solidloop/deferred"
"""Our own annotation, of a tool that the model has to search for. No server can set it."""


@dataclass(frozen=True, slots=True)
class OfferedTool:
    name: str
    """What the loop calls it. A request maps it to a name that providers take."""
    remote_name: str
    """What the server calls it."""
    description: str = ""
    input_schema: Json = field(default_factory=dict)
    annotations: Json = field(default_factory=dict)

    @property
    def is_read_only(self) -> bool:
        return self.annotations.get("readOnlyHint") is True

    @property
    def is_deferred(self) -> bool:
        return DEFERRED_KEY in self.annotations

    @property
    def is_repeatable(self) -> bool:
        return self.is_read_only or self.annotations.get("idempotentHint") is True

    def decoded(self, arguments: Json) -> Json:
        """The arguments as its server gets them: see `decode_strings`."""
        decoded: Json = decode_strings(arguments, self.input_schema)
        return decoded


def offered(listed: Json, prefix: str, is_deferred: bool = False) -> OfferedTool:
    annotations = {k: v for k, v in member(listed, "annotations").items() if k != DEFERRED_KEY}
    description = listed.get("description") or listed.get("title") or ""
    return OfferedTool(
        name=storable(prefix + ("_" if prefix[-1:].isalnum() else "") + listed["name"]),
        remote_name=listed["name"],
        description=storable(str(description)),
        input_schema=member(listed, "inputSchema") or {"type": "object", "properties": {}},
        annotations=annotations | ({DEFERRED_KEY: True} if is_deferred else {}),
    )
