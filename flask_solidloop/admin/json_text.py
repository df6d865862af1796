"""Lays JSON text out for people without decoding it, so that numbers and repeated keys stay."""

import json
import re
import unicodedata
from typing import Any

from flask_solidloop import exact_json

_TOKEN = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"|\{\s*\}|\[\s*\]|[{}\[\],:]|[^\s{}\[\],:"]+')
_ESCAPE = re.compile(
    r"\\u(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2})|\\u(?i:[0-9a-f]{4})|\\\\"
)
_NOT_ASCII = re.compile(r"[^\x00-\x7e]")


def as_sent(text: str) -> str:
    """Indent an object or an array, and change nothing else that can be seen."""
    return _NOT_ASCII.sub(_spelled_out, _indented(text))


def pretty(value: Any) -> str:
    r"""As `as_sent`, for text or a value, with "é" in place of `\u00e9`."""
    return as_sent(readable(value if isinstance(value, str) else exact_json.dumps(value)))


def readable(text: str) -> str:
    """Write out the escaped letters in JSON, which may be cut off. Other text stays as it is."""
    return _ESCAPE.sub(_unescaped, text) if looks_like_json(text) else text


def looks_like_json(text: str) -> bool:
    return text.lstrip().startswith(("{", "[", '"'))


def _indented(text: str) -> str:
    """Unchanged if it is no JSON, or nests so deeply that nearly all would be indentation."""
    try:
        if not isinstance(exact_json.loads(text), dict | list):
            return text
    except ValueError:
        return text
    pieces, depth, room = [], 0, 1000 + 10 * len(text)
    for token in _TOKEN.findall(text):
        if token in ("{", "[", ","):
            depth += token != ","
            token += "\n" + "  " * depth
        elif token in ("}", "]"):
            depth -= 1
            token = "\n" + "  " * depth + token
        pieces.append(": " if token == ":" else token)
        if (room := room - len(token)) < 0:
            return text
    return "".join(pieces)


def _unescaped(found: re.Match[str]) -> str:
    mark: str = json.loads(f'"{found[0]}"') if found[0][1] == "u" else ""
    return found[0] if mark.isascii() or _is_unseen(mark) else mark


def _spelled_out(found: re.Match[str]) -> str:
    return json.dumps(found[0])[1:-1] if _is_unseen(found[0]) else found[0]


def _is_unseen(mark: str) -> bool:
    """Whether it is invisible or reorders text. An approver must see such a character."""
    return unicodedata.category(mark)[0] == "C" or "VARIATION SEL" in unicodedata.name(mark, "")
