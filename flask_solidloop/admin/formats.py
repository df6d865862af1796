"""How numbers, times and advice are written on a page."""

from collections.abc import Callable
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

from markupsafe import Markup

from flask_solidloop.admin.json_text import as_sent, pretty, readable
from flask_solidloop.mcp.results import as_text

NOTHING = "\N{EN DASH}"
LONGEST_ANSWER = 4000

_ADVICE = {
    "Call unfreeze() first.": "Unfreeze it first.",
    "Reopen it with send().": "Send it a message to reopen it.",
    "resume() allows as many again.": "Resume it to allow as many again.",
    "resume(budget=Budget(...)) allows more.": "Resume it with a larger budget to allow more.",
    "then resume() the loop": "then resume the loop",
    "Pass force=True to rewind all the same.": "Press Rewind again to see its calls, and confirm.",
}


def number(value: float | None) -> str:
    return NOTHING if value is None else f"{value:,.0f}"


def money(dollars: Decimal | float | None) -> str:
    if dollars is None:
        return NOTHING
    if 0 < dollars < 0.0001:
        return "<$0.0001"
    return f"${dollars:,.4f}" if 0 < float(dollars) < 0.1 else f"${dollars:,.2f}"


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


def answer(value: object) -> str:
    """What was given to a question, cut to a length that a page can show."""
    text = ("no", "yes")[value] if isinstance(value, bool) else as_text(value)
    return text if len(text) <= LONGEST_ANSWER else f"{text[:LONGEST_ANSWER]}… (cut here)"


def without_python(text: str) -> str:
    """An engine's message, with its advice to call a method put in terms of the page's buttons."""
    for python, plain in _ADVICE.items():
        text = text.replace(python, plain)
    return text


FILTERS: dict[str, Callable[[Any], Any]] = {
    each.__name__: each
    for each in (
        number,
        money,
        span,
        moment,
        words,
        answer,
        without_python,
        as_sent,
        pretty,
        readable,
    )
}
