"""Small values that several dialects read or write the same way."""

from __future__ import annotations

import re
from typing import Any
from urllib.parse import urlsplit

from flask_solidloop.content import Attachment, Document
from flask_solidloop.llm.chat import ChatMessage

_VERSION = re.compile(r"/v\d\w*(/|$)")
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
