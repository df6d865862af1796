"""The headers in which a modern request repeats parts of its body, for proxies to route on."""

from __future__ import annotations

import base64
import re
from collections.abc import Callable, Iterator
from typing import Any

from flask_solidloop.mcp.protocol import Code, Json, member
from flask_solidloop.mcp.server_errors import McpError

VERSION = "mcp-protocol-version"
SESSION = "mcp-session-id"

_NAMED_BY = {"tools/call": "name", "prompts/get": "name", "resources/read": "uri"}
_MARK = "x-mcp-header"
_WRAPPED = re.compile(r"=\?base64\?(.*)\?=")
_TOKEN = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_DATA_KEYWORDS = frozenset({"const", "default", "enum", "examples"})


def mirrored(message: Json, input_schema: Json | None) -> dict[str, str]:
    """The headers to send with `message`."""
    return {
        name: _wrap(text)
        for name, value in _mirrored_values(message, input_schema)
        if (text := _as_text(value)) is not None
    }


def check_mirrored(
    message: Json, input_schema: Json | None, header: Callable[[str], str | None]
) -> None:
    """Refuse a request that tells a proxy one thing and us another."""
    for name, value in _mirrored_values(message, input_schema):
        sent, expected = header(name), _as_text(value)
        if sent is None and expected is None:
            continue
        text = None if sent is None else _unwrap(sent.strip())
        if text is not None and isinstance(value, int | float):
            text = re.sub(r"\.0+$", "", text)
        if text is None or text != expected:
            raise McpError(f"The {name} header does not match the body.", Code.HEADER_MISMATCH)


def can_mirror(input_schema: Json) -> bool:
    """Whether its marks are valid. The protocol has clients drop a tool whose marks are not."""
    marks = [schema for _, schema in _marked(input_schema)]
    valid = {
        schema[_MARK].lower()
        for schema in marks
        if isinstance(schema[_MARK], str)
        and _TOKEN.fullmatch(schema[_MARK])
        and schema.get("type") in ("string", "integer", "boolean")
    }
    return len(valid) == _count_marks(input_schema)


def _mirrored_values(message: Json, input_schema: Json | None) -> Iterator[tuple[str, Any]]:
    params = member(message, "params")
    yield "mcp-method", message["method"]
    if key := _NAMED_BY.get(message["method"]):
        yield "mcp-name", params.get(key)
    for path, schema in _marked(input_schema):
        holder = member(params, "arguments")
        for step in path[:-1]:
            holder = member(holder, step)
        yield f"mcp-param-{schema[_MARK]}".lower(), holder.get(path[-1])


def _marked(schema: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Json]]:
    for name, child in member(schema, "properties").items():
        if isinstance(child, dict):
            if _MARK in child:
                yield (*path, name), child
            yield from _marked(child, (*path, name))


def _count_marks(node: Any) -> int:
    if isinstance(node, list):
        return sum(map(_count_marks, node))
    if not isinstance(node, dict):
        return 0
    children = [v for k, v in node.items() if k != "properties" and k not in _DATA_KEYWORDS]
    return (_MARK in node) + _count_marks([*children, *member(node, "properties").values()])


def _as_text(value: Any) -> str | None:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value) if isinstance(value, str | int | float) else None


def _wrap(text: str) -> str:
    plain = text.isascii() and text.isprintable() and text == text.strip()
    if plain and not _WRAPPED.fullmatch(text):
        return text
    return f"=?base64?{base64.b64encode(text.encode(errors='replace')).decode()}?="


def _unwrap(text: str) -> str | None:
    if not (wrapped := _WRAPPED.fullmatch(text)):
        return text
    try:
        return base64.b64decode(wrapped[1], validate=True).decode()
    except ValueError:
        return None
