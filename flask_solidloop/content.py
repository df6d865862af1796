"""What a message holds: text, or a list of text, images and documents."""

from __future__ import annotations

import base64
import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import PurePath
from typing import Any, TypeAlias

MAX_ATTACHMENT_BYTES = 32 * 2**20

# Not `mimetypes`, whose answers differ between machines and between versions of Python.
_ENDINGS = {
    ".pdf": "application/pdf",
    ".txt": "text/plain",
    ".csv": "text/csv",
    ".md": "text/markdown",
    ".html": "text/html",
    ".json": "application/json",
    ".xml": "application/xml",
    ".yaml": "application/yaml",
    ".yml": "application/yaml",
}
# What browsers call an upload that they do not know, and on Windows a CSV file.
_VAGUE_MEDIA = ("application/octet-stream", "application/vnd.ms-excel")
_TEXT_MEDIA = re.compile(r"text/.*|application/(x-|.*\+)?(json|xml|yaml)")
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Attachment:
    """Bytes that go to the model beside text."""

    data: bytes = field(repr=False)
    media_type: str

    def __post_init__(self) -> None:
        kind = type(self).__name__
        if not isinstance(self.data, bytes | bytearray | memoryview):
            raise ValueError(f"{kind} takes the file's bytes, such as path.read_bytes().")
        object.__setattr__(self, "data", bytes(self.data))
        if not self.data:
            raise ValueError(f"The {kind} is empty. If its file was read before, seek(0) first.")
        if len(self.data) > MAX_ATTACHMENT_BYTES:
            raise ValueError(f"{kind} takes up to {MAX_ATTACHMENT_BYTES >> 20} MiB. Send less.")
        media_type = plain_media_type(self.media_type)
        if not re.fullmatch(r"[\w.+-]+/[\w.+-]+", media_type):
            raise ValueError(f"{self.media_type!r} is not a media type, such as 'image/png'.")
        object.__setattr__(self, "media_type", media_type)

    @cached_property
    def base64(self) -> str:
        return base64.b64encode(self.data).decode()

    @cached_property
    def _digest(self) -> str:
        return hashlib.sha256(self.data).hexdigest()


@dataclass(frozen=True)
class Image(Attachment):
    """A picture: `Image(path.read_bytes(), "image/png")`."""


@dataclass(frozen=True)
class Document(Attachment):
    """A file for the model to read: `Document(path.read_bytes(), name="invoice.pdf")`."""

    media_type: str = ""
    """By default PDF for a PDF, else that of the name's ending, else plain text."""
    name: str | None = None

    def __post_init__(self) -> None:
        name = self.name.name if isinstance(self.name, PurePath) else self.name
        given = self.media_type
        object.__setattr__(self, "name", name)
        object.__setattr__(self, "media_type", given or "text/plain")
        super().__post_init__()
        if not given or self.media_type in _VAGUE_MEDIA:
            ending = ".pdf" if self.data.startswith(b"%PDF-") else PurePath(name or "").suffix
            object.__setattr__(self, "media_type", _ENDINGS.get(ending.lower(), self.media_type))
        try:
            self._text()
        except UnicodeDecodeError:
            raise ValueError(
                f"{name or 'The Document'} is not UTF-8 text. Convert it, as with "
                "data.decode('cp1252').encode(), or if it is not text, pass its media_type."
            ) from None

    def _text(self) -> str | None:
        return self.data.decode("utf-8-sig") if _TEXT_MEDIA.fullmatch(self.media_type) else None


Part: TypeAlias = str | Image | Document
Content: TypeAlias = str | Sequence[Part]


def plain_media_type(given: object) -> str:
    return str(given).partition(";")[0].strip().lower().replace("/jpg", "/jpeg")


def parts_of(content: Content) -> Sequence[Part]:
    return [content] if isinstance(content, str) else content


def text_of(content: Content) -> str:
    """The text alone, with a line break between parts."""
    if isinstance(content, str):
        return content
    return "\n".join(part for part in content if isinstance(part, str))


def attachments_of(content: Content) -> list[Image | Document]:
    if isinstance(content, str):
        return []
    return [part for part in content if not isinstance(part, str)]


def storable(text: str) -> str:
    """Replace what PostgreSQL and UTF-8 cannot hold, NUL and lone surrogates, with U+FFFD."""
    if not text.isascii() and _SURROGATE.search(text):
        # The round trip also joins the halves of a pair that arrived in two deltas.
        text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text.replace("\x00", "\ufffd")


def storable_json(value: Any) -> Any:
    """`storable`, for every string in a JSON value."""
    if isinstance(value, str):
        return storable(value)
    if isinstance(value, dict):
        return {storable_json(key): storable_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [storable_json(item) for item in value]
    return value
