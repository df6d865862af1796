"""How numbers, times and JSON are written on a page."""

import json
import re
import unicodedata
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

from markupsafe import Markup

from flask_solidloop import exact_json

NOTHING = "\N{EN DASH}"

_NOT_ASCII = re.compile(r"[^\x00-\x7e]")


def number(value: float | None) -> str:
    return NOTHING if value is None else f"{value:,.0f}"


def money(dollars: Decimal | float | None) -> str:
    if dollars is None:
        return NOTHING
    if 0 < dollars < 0.0001:
        return "<$0.0001"
    return f"${dollars:,.4f}" if 0 < dollars < 0.1 else f"${dollars:,.2f}"


def span(seconds: float | None) -> str:
    if seconds is None:
        return NOTHING
    for size, unit in (86_400, "d"), (3600, "h"), (60, "min"):
        if seconds >= 2 * size:
            return f"{seconds / size:,.0f} {unit}"
    if seconds < 1:
        return "<1 ms" if 0 < seconds < 0.001 else f"{max(seconds, 0) * 1000:.0f} ms"
    return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"


def moment(at: datetime | None) -> str:
    """A `<time>` element in UTC, which the page's script converts to the reader's zone."""
    if at is None:
        return NOTHING
    at = at.astimezone(UTC)
    stamp = at.isoformat(timespec="seconds")
    return Markup(f'<time datetime="{stamp}">{at:%b %d %H:%M:%S} UTC</time>')


def words(name: object) -> str:
    return str(name).replace("_", " ")


def pretty(value: Any) -> str:
    """Indents a JSON object or array. Other text is not parsed, or "1.10" would become 1.1."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with suppress(ValueError):
            value = exact_json.loads(value)
    text = value if isinstance(value, str) else _indented(value)
    return _NOT_ASCII.sub(_spelled_out, text)


def _indented(value: Any) -> str:
    """On one line, if it nests so deeply that nearly all of it would be indentation."""
    compact, indented = exact_json.dumps(value), exact_json.dumps(value, indent=2)
    return indented if len(indented) <= 1000 + 10 * len(compact) else compact


def _spelled_out(found: re.Match[str]) -> str:
    """Escape a character that is invisible or reorders text: an approver must see it."""
    mark = found[0]
    is_unseen = unicodedata.category(mark)[0] == "C" or "VARIATION SEL" in unicodedata.name(
        mark, ""
    )
    return json.dumps(mark)[1:-1] if is_unseen else mark


FILTERS = {each.__name__: each for each in (number, money, span, moment, words, pretty)}
