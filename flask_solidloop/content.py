"""What a message holds: text, or a list of text, images and documents."""

from __future__ import annotations

import base64
import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import PurePath
from typing import Any, TypeAlias

import webencodings  # type: ignore[import-untyped]
from werkzeug.http import parse_options_header

MAX_ATTACHMENT_BYTES = 32 * 2**20
MAX_FILES_BYTES = 64 * 2**20
"""Of all the attachments in one message, in one tool result, and in one request to a model."""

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
_SIGNATURES = {
    "application/pdf": re.compile(rb"%PDF-"),
    "image/png": re.compile(rb"\x89PNG\r\n"),
    "image/jpeg": re.compile(rb"\xff\xd8\xff"),
    "image/gif": re.compile(rb"GIF8[79]a"),
    "image/webp": re.compile(rb"RIFF.{4}WEBP", re.S),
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
        # Uploads are labelled by their names, and providers refuse a label that the bytes belie.
        known = (kind for kind, signature in _SIGNATURES.items() if signature.match(self.data))
        object.__setattr__(self, "media_type", next(known, media_type))

    @cached_property
    def base64(self) -> str:
        """The bytes in Base64, as providers take them."""
        return base64.b64encode(self.data).decode()

    @cached_property
    def _digest(self) -> str:
        return hashlib.sha256(self.data).hexdigest()


@dataclass(frozen=True)
class Image(Attachment):
    """A picture to send to the model: `Image(path.read_bytes(), "image/png")`.

    Args:
        data: The file's bytes, up to 32 MiB.
        media_type: Its type. It is corrected if the first bytes show another.
    """


@dataclass(frozen=True)
class Document(Attachment):
    """A file for the model to read: `Document(path.read_bytes(), name="invoice.pdf")`.

    Args:
        data: The file's bytes, up to 32 MiB.
        media_type: Its type, with a charset if it is text and not UTF-8. By default it is told from
            the bytes or the name.
        name: The file name that the model sees.
    """

    media_type: str = ""
    name: str | None = None

    def __post_init__(self) -> None:
        name = self.name.name if isinstance(self.name, PurePath) else self.name
        given = self.media_type
        object.__setattr__(self, "name", name)
        object.__setattr__(self, "media_type", given or "text/plain")
        super().__post_init__()
        if self.media_type in (_VAGUE_MEDIA if given else ["text/plain"]):
            ending = PurePath(name or "").suffix.lower()
            object.__setattr__(self, "media_type", _ENDINGS.get(ending, self.media_type))
        if is_text_type(self.media_type):
            self._convert_to_utf8(_charset(given))

    def _convert_to_utf8(self, charset: str) -> None:
        labelled = webencodings.lookup(charset) or webencodings.UTF8
        try:
            text, encoding = webencodings.decode(self.data, labelled, errors="strict")
        except UnicodeDecodeError:
            text = None
        # UTF-32, and UTF-16 without its byte order mark, decode to text that is half NULs.
        if text is None or text.count("\x00") > len(text) / 3:
            raise ValueError(
                f"{self.name or 'The Document'} is not {labelled.name.upper()} text. Name its "
                "encoding, as in media_type='text/csv; charset=windows-1252', or if it is not "
                "text, pass its media_type."
            )
        if encoding.name != "utf-8":
            object.__setattr__(self, "data", text.encode() or b"\n")


Part: TypeAlias = str | Image | Document
Content: TypeAlias = str | Sequence[Part]


def digest_of(attachment: Attachment) -> str:
    """The SHA-256 of its bytes, computed once."""
    return attachment._digest


def stored_document(data: bytes, media_type: str, name: str | None) -> Document:
    """A `Document` that was accepted when it was stored, and is not checked again."""
    document = object.__new__(Document)
    vars(document).update(data=data, media_type=media_type, name=name)
    return document


def document_text(document: Document) -> str | None:
    """A text file as the model gets it, with its name. `None` for any other kind."""
    if not is_text_type(document.media_type):
        return None
    name = json.dumps(document.name or "", ensure_ascii=False)
    return storable(f"<document name={name}>\n{document.data.decode('utf-8-sig')}\n</document>")


def plain_media_type(given: object) -> str:
    """In lower case, without parameters, and with the common "image/jpg" corrected."""
    return parse_options_header(str(given))[0].strip().lower().replace("/jpg", "/jpeg")


def is_text_type(media_type: str) -> bool:
    return bool(_TEXT_MEDIA.fullmatch(media_type))


def _charset(media_type: str) -> str:
    # People also write "charset = utf-8", which HTTP does not allow.
    return parse_options_header("".join(str(media_type).split()))[1].get("charset", "")


def inlined(content: Content) -> Content:
    """The content with each text file as text, which every model reads."""
    if isinstance(content, str):
        return content
    return [(isinstance(part, Document) and document_text(part)) or part for part in content]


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


def readable_file(data: bytes, media_type: str, name: str | None) -> Image | Document:
    """The file as a part that every provider takes, or `ValueError`. Its bytes tell its type."""
    file = Document(data, media_type, name or None)
    if (signature := _SIGNATURES.get(file.media_type)) and signature.match(data):
        return file if file.media_type == "application/pdf" else Image(data, file.media_type)
    if not is_text_type(file.media_type):
        raise ValueError(f"A model cannot read this file of type {file.media_type}.")
    return file
