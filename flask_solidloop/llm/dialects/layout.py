"""The order of a turn's blocks, for providers that want their reasoning back where it stood.

Text, calls and files are stored once, on the message, where middleware may edit them. The layout
holds only a slot for each, between the blocks that go back unchanged.
"""

from __future__ import annotations

from collections.abc import Iterator

from flask_solidloop.content import Attachment, attachments_of, digest_of, text_of
from flask_solidloop.llm.chat import Call, ChatMessage
from flask_solidloop.llm.dialect import JSON


def text_slot(text: str, fields: JSON) -> JSON:
    return {"slot": "text", "chars": len(text), "fields": fields}


def call_slot(fields: JSON) -> JSON:
    return {"slot": "call", "fields": fields}


def file_slot(file: Attachment, fields: JSON) -> JSON:
    return {"slot": "file", "digest": digest_of(file), "fields": fields}


def verbatim(block: JSON) -> JSON:
    return {"slot": None, "fields": block}


def has_verbatim(layout: list[JSON]) -> bool:
    return any(entry["slot"] in (None, "file") for entry in layout)


def laid_out(message: ChatMessage) -> Iterator[tuple[str | Call | Attachment | None, JSON]]:
    """Each text, call or file with its own fields, and each other block with `None`."""
    layout = (message.native and message.native.get("blocks")) or ()
    text, calls = text_of(message.content), iter(message.tool_calls)
    files = {digest_of(file): file for file in attachments_of(message.content)}
    lengths = [entry["chars"] for entry in layout if entry["slot"] == "text"]
    edited = sum(lengths) != len(text)
    for entry in layout:
        if entry["slot"] is None:
            yield None, entry["fields"]
        elif entry["slot"] == "text":
            end = len(text) if edited else entry["chars"]
            yield text[:end], entry["fields"]
            text = text[end:]
        elif entry["slot"] == "file":
            if entry["digest"] in files:
                yield files[entry["digest"]], entry["fields"]
        elif call := next(calls, None):
            yield call, entry["fields"]
    if text:
        yield text, {}
    for call in calls:
        yield call, {}
