"""A call's arguments, which are kept as the JSON text that the model wrote."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from typing import Any

from flask_solidloop import exact_json
from flask_solidloop.content import storable, storable_json

_SUSPECT_ESCAPE = re.compile(r"\\u(0000|d[89a-f])", re.I)


def parse_arguments(text: str) -> dict[str, Any] | None:
    """The arguments, or `None` unless they are one whole JSON object. Such a call must not run."""
    try:
        value = exact_json.loads(text)
    except (ValueError, TypeError):
        return None
    return value if isinstance(value, dict) else None


def as_text(arguments: Any) -> str:
    """Arguments as JSON text, with every digit of the numbers that `parse_arguments` read."""
    if arguments is None or isinstance(arguments, str):
        return arguments or ""
    return exact_json.dumps(arguments)


def tidy_arguments(text: str, *, cut_off: bool) -> str:
    """Spell "no arguments" one way, and replace the escapes that PostgreSQL cannot hold."""
    if text.strip() in ("", "null"):
        return "" if cut_off else "{}"
    if _SUSPECT_ESCAPE.search(text):
        with suppress(ValueError, RecursionError):
            value = json.loads(text, parse_float=exact_json.parse_float)
            if (clean := storable_json(value)) != value:
                return exact_json.dumps(clean)
    return storable(text)
