"""Reads a POST of the AI SDK's. Only its last message counts, since history is not the client's."""

import base64
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from flask import abort, request

from flask_solidloop import exact_json
from flask_solidloop.content import Content, Document, Image, Part, readable_file, storable, text_of
from flask_solidloop.mcp.protocol import Json
from flask_solidloop.web.json_body import read_json_body

MAX_BODY_BYTES, MAX_BODY_BYTES_WITH_UPLOADS = 4 * 2**20, 32 * 2**20
LONGEST_TEXT = 100_000
MAX_FILES = 10
LONGEST_ID = 200

_DATA_URL = re.compile(r"data:([^,]{0,200});base64,")
_LONE_SURROGATE = re.compile(rb"\\ud(?:[89ab]..(?!\\ud[c-f])|(?<!\\ud[89ab]..\\ud)[c-f]..)", re.I)


@dataclass(frozen=True, slots=True)
class Posted:
    chat_id: str
    message: Json
    """The last one. Its `id` is text, and its `parts` are objects."""
    regenerates: bool
    is_edit: bool


def read(uploads: bool) -> Posted:
    body = _body(MAX_BODY_BYTES_WITH_UPLOADS if uploads else MAX_BODY_BYTES)
    match body:
        case {
            "id": chat_id,
            "messages": [*_, {"role": "user" | "assistant", "parts": [*parts]} as last],
        }:
            if not all(isinstance(part, dict) for part in parts):
                _refuse("The parts of a message are objects.")
        case _:
            _refuse("Send an id and messages, the last of them the user's or the assistant's.")
    is_edit = body.get("messageId") == _checked_id(last.get("id"))
    return Posted(_checked_id(chat_id), last, body.get("trigger") == "regenerate-message", is_edit)


def content_of(message: Json, uploads: bool, stored: Mapping[str, Image | Document]) -> Content:
    """`stored` has the files of the message that this one replaces, by their addresses."""
    texts = [part.get("text") for part in message["parts"] if part.get("type") == "text"]
    files = [part for part in message["parts"] if part.get("type") == "file"]
    if not all(isinstance(text, str) for text in texts):
        _refuse("A text part has its text in `text`.")
    if len(text := storable(text_of(texts))) > LONGEST_TEXT:
        abort(413, f"A message takes up to {LONGEST_TEXT:,} characters. Send less.")
    if files and not uploads:
        _refuse("This chat takes no files. Send the text alone.")
    if len(files) > MAX_FILES:
        abort(413, f"A message takes up to {MAX_FILES} files. Send fewer.")
    if not files:
        return text if text.strip() else _refuse("The message is empty.")
    attached: list[Part] = [stored.get(str(part.get("url"))) or _file(part) for part in files]
    return [text, *attached] if text.strip() else attached


def _file(part: Json) -> Image | Document:
    url, name = part.get("url"), storable(str(part.get("filename") or ""))[:200]
    if not isinstance(url, str) or not (start := _DATA_URL.match(url)):
        _refuse("Send a file's own bytes, as a data: URL in Base64.")
    try:
        return readable_file(base64.b64decode(url[start.end() :]), start[1], name)
    except ValueError:
        kinds = "a PDF, a PNG, JPEG, GIF or WebP image, or text in UTF-8"
        return abort(415, f"{name or 'That file'} cannot be read. Send {kinds}.")


def _body(limit: int) -> Any:
    data = read_json_body(request, limit)
    if _LONE_SURROGATE.search(data):  # Half of an emoji, which a browser sends and UTF-8 cannot.
        data = _LONE_SURROGATE.sub(rb"\\ufffd", data.replace(rb"\\", rb"\u005c"))
    try:
        return exact_json.loads(data)
    except ValueError as error:
        _refuse(f"The body cannot be read as JSON: {error}.")


def _checked_id(given: Any) -> str:
    is_text = isinstance(given, str) and given.isprintable() and given.strip(". ")
    if not is_text or "/" in given or len(given) > LONGEST_ID:
        _refuse(f"An id is text of 1 to {LONGEST_ID} characters, with no slash.")
    return str(given)


def _refuse(why: str) -> NoReturn:
    abort(400, why)
