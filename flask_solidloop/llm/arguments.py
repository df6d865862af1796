"""A call's arguments, which are kept as the JSON text that the model wrote."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from flask_solidloop.content import storable, storable_json

_SUSPECT_ESCAPE = re.compile(r"\\u(0000|d[89a-f])", re.I)


def parse_arguments(text: str) -> dict[str, Any] | None:
    """The arguments, or `None` unless they are one whole JSON object. Such a call must not run."""
    try:
        value = from_json(text, allow_inf_nan=False)
    except (ValueError, TypeError):
        return None
    return value if isinstance(value, dict) else None


def as_text(arguments: Any) -> str:
    """Arguments as text, for providers that send them parsed."""
    if arguments is None or isinstance(arguments, str):
        return arguments or ""
    return json.dumps(arguments, ensure_ascii=False)


def tidy_arguments(text: str, *, cut_off: bool) -> str:
    """Spell "no arguments" one way, and replace the escapes that PostgreSQL cannot hold."""
    if text.strip() in ("", "null"):
        return "" if cut_off else "{}"
    if _SUSPECT_ESCAPE.search(text):
        with suppress(ValueError, RecursionError):
            value = json.loads(text)
            if (clean := storable_json(value)) != value:
                return json.dumps(clean, ensure_ascii=False)
    return storable(text)
