"""Small values that several dialects read or write the same way."""

from __future__ import annotations

import re
from base64 import b64decode
from decimal import Decimal
from typing import Any
from urllib.parse import urlsplit

from flask_solidloop.content import Attachment, Document, Image, plain_media_type, stored_document
from flask_solidloop.llm.chat import ChatMessage, Citation
from flask_solidloop.llm.dialect import JSON

_VERSION = re.compile(r"/v\d\w*(/|$)")
_DATA_URL = re.compile(r"data:([\w.+/-]+);base64,")
_MAX_TOKENS = 2**31 - 1


def tokens(source: Any, *path: str) -> int:
    """A count from a usage report, in which any part may be missing or null."""
    for key in path:
        source = source.get(key) if isinstance(source, dict) else None
    return int(min(source, _MAX_TOKENS)) if isinstance(source, int | float) and source > 0 else 0


def is_versioned(base_url: str) -> bool:
    return _VERSION.search(urlsplit(base_url).path) is not None


def openai_url(base_url: str, endpoint: str) -> str:
    if base_url.endswith(endpoint):
        return base_url
    base_url = base_url.removesuffix("/chat/completions").removesuffix("/responses")
    lacks_version = urlsplit(base_url).path in ("", "/api", "/openai")
    return base_url + ("/v1" if lacks_version else "") + endpoint


def data_url(attachment: Attachment) -> str:
    return f"data:{attachment.media_type};base64,{attachment.base64}"


def filename(document: Document) -> str:
    return document.name or f"document.{document.media_type.rpartition('/')[2]}"


def marked(result: ChatMessage, text: str) -> str:
    """A tool result's text, with a failure marked in it, for APIs that have no flag for that."""
    return f"Error: {text}" if result.is_error and not text.startswith("Error") else text


def generated_file(data: bytes, media_type: str, name: str | None = None) -> Image | Document:
    """A file that a model made. One that cannot be read as its type is kept as bytes."""
    media_type = plain_media_type(media_type) or "application/octet-stream"
    try:
        document = Document(data, media_type, name)
    except ValueError:  # Text in an unknown encoding, or an empty file.
        return stored_document(data, "application/octet-stream", name)
    is_picture = document.media_type.startswith("image/")
    return Image(data, document.media_type) if is_picture else document


def file_in_data_url(url: Any) -> Image | Document | None:
    found = _DATA_URL.match(url) if isinstance(url, str) else None
    return generated_file(b64decode(url[found.end() :]), found[1]) if found else None


def citation(fields: JSON, offset: int = 0) -> Citation:
    """Read an annotation of OpenAI's, on a text that starts at `offset` in the reply."""
    start, end = (
        tokens(fields, k) or tokens(fields, "index") for k in ("start_index", "end_index")
    )
    return Citation(
        url=fields.get("url"),
        title=fields.get("title") or fields.get("filename"),
        quote=fields.get("content"),
        file_id=fields.get("file_id"),
        start=offset + start if end else None,
        end=offset + end if end else None,
    )


def reported_cost(usage: JSON) -> Decimal | None:
    """The dollars in a usage report, as OpenRouter, LiteLLM, Perplexity and xAI give them."""
    cost = usage.get("cost")
    amounts = [cost.get("total_cost") if isinstance(cost, dict) else cost]
    if usage.get("is_byok"):  # Then `cost` is only the gateway's own fee.
        amounts.append((usage.get("cost_details") or {}).get("upstream_inference_cost"))
    if type(ticks := usage.get("cost_in_usd_ticks")) is int:
        return Decimal(ticks).scaleb(-10)
    known = [a for a in amounts if isinstance(a, int | float) and 0 <= a < _MAX_TOKENS]
    return sum((Decimal(str(amount)) for amount in known), Decimal()) if known else None
