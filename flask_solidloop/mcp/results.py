"""Python values as MCP content, and MCP content as what a model can read."""

from __future__ import annotations

import base64
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import quote, unquote

from flask_solidloop import exact_json
from flask_solidloop.content import (
    MAX_FILES_BYTES,
    Attachment,
    Content,
    Document,
    Image,
    Part,
    document_text,
    is_text_type,
    plain_media_type,
    storable,
    text_of,
)
from flask_solidloop.mcp.protocol import Json, decode, member
from flask_solidloop.mcp.serialization import is_collection, to_plain

# A provider refuses a whole request, and so the loop, over one attachment of another type.
_IMAGE_TYPES = frozenset({"image/png", "image/jpeg", "image/gif", "image/webp"})
_ATTACHMENT = "attachment:///"


def tool_result(value: Any) -> Json:
    """Any Python value as a `CallToolResult`."""
    return {"content": content_blocks(value), "isError": False}


def error_result(text: str) -> Json:
    return {"content": content_blocks(text), "isError": True}


def content_blocks(value: Any) -> list[Json]:
    if value is None:
        return []
    if is_collection(value) and not hasattr(value, "_asdict"):
        value = list(value)
    if isinstance(value, list | tuple) and any(isinstance(item, Attachment) for item in value):
        return [_block(item) for item in _within_file_limit(value)]
    return [_block(value)]


def _within_file_limit(items: Iterable[Any]) -> Iterator[Any]:
    """The items, with a note for each file that does not fit. The tool has had its effect."""
    room = MAX_FILES_BYTES
    for item in items:
        size = len(item.data) if isinstance(item, Attachment) else 0
        if size <= room:
            room -= size
            yield item
        else:
            yield (
                f"[A file ({item.media_type}) was left out: the files of one result take up to "
                f"{MAX_FILES_BYTES >> 20} MiB together. Ask for fewer at a time.]"
            )


def as_text(value: Any) -> str:
    plain = to_plain(value)
    return plain if isinstance(plain, str) else exact_json.dumps(plain)


def resource_contents(uri: str, value: Any, media_type: str | None) -> Json:
    if isinstance(value, Attachment):
        value, media_type = value.data, value.media_type
        if is_text_type(media_type) or media_type.endswith(("json", "xml")):
            value = value.decode("utf-8-sig", errors="replace")
    if isinstance(value, bytes):
        blob = base64.b64encode(value).decode()
        return {"uri": uri, "mimeType": media_type or "application/octet-stream", "blob": blob}
    usual = "text/plain" if isinstance(value, str) else "application/json"
    return {"uri": uri, "mimeType": media_type or usual, "text": as_text(value)}


def _block(value: Any) -> Json:
    if not isinstance(value, Attachment):
        return {"type": "text", "text": as_text(value)}
    kind = value.media_type.partition("/")[0]
    if kind in ("image", "audio"):
        return {"type": kind, "data": value.base64, "mimeType": value.media_type}
    name = getattr(value, "name", None) or ""
    uri = name if "://" in name else _ATTACHMENT + quote(name)
    return {"type": "resource", "resource": resource_contents(uri, value, None)}


def result_content(result: Json) -> Content:
    """What the model sees of a `CallToolResult`. What it cannot read is named, not dropped."""
    blocks = result.get("content") or []
    parts = [_part(block) for block in (blocks if isinstance(blocks, list) else [blocks])]
    structured = result.get("structuredContent")
    if structured is not None and not _repeats(parts, structured):
        parts.append(as_text(structured))
    return text_of(parts) if all(isinstance(part, str) for part in parts) else parts


def _repeats(parts: list[Part], structured: Any) -> bool:
    """Whether the text holds the same data. The SDKs wrap what is no object as {"result": ...}."""
    texts = [part for part in parts if isinstance(part, str)]
    decoded = [decode(text) for text in texts]
    forms = [*texts, *decoded, texts, decoded] if texts else []
    return any(structured in (form, {"result": form}) for form in forms)


def _part(block: Any) -> Part:
    match block:
        case {"type": "text", "text": str(text)} | {"resource": {"text": str(text)}}:
            return storable(text)
        case {"type": "image" | "audio", "data": str(data)}:
            return _attachment(data, block.get("mimeType"), "")
        case {"resource": {"blob": str(data)}}:
            resource = member(block, "resource")
            return _attachment(data, resource.get("mimeType"), str(resource.get("uri", "")))
    return as_text(block)


def _attachment(encoded: str, media_type: Any, uri: str) -> Part:
    """A text file becomes text, so that tool middleware reads it like any other result."""
    label = media_type if isinstance(media_type, str) else ""
    name = storable(unquote(uri.rpartition("/")[2]))
    try:
        file = Document(base64.b64decode(encoded), label, name or None)
        if file.media_type in _IMAGE_TYPES:
            return Image(file.data, file.media_type)
        if file.media_type == "application/pdf":
            return file
        if text := document_text(file):
            return text
        why = "the model cannot read this type"
    except ValueError:
        why = "it is empty, damaged, too large or in an encoding that it does not name"
    kind = plain_media_type(label) or "no type"
    return storable(f"[{name or 'An attachment'} ({kind}) was left out: {why}.]")
