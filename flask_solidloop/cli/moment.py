"""An option that takes a time, as a span such as `2h` or as a date."""

import re
from datetime import UTC, datetime, timedelta, tzinfo
from typing import Any

import click

_UNITS = {
    "seconds": ("s", "sec", "secs", "second"),
    "minutes": ("m", "min", "mins", "minute"),
    "hours": ("h", "hr", "hrs", "hour"),
    "days": ("d", "day"),
    "weeks": ("w", "week"),
}
_UNIT_OF = {typed: unit for unit, short in _UNITS.items() for typed in (unit, *short)}
_SPAN_PART = re.compile(r"(\d+(?:\.\d+)?) ?([a-z]+) ?", re.I)


def parse_moment(context: click.Context, option: Any, typed: str | None) -> datetime | None:
    """A time in the past. One without a zone is local."""
    moment = _parse(typed, None)
    if moment and moment > datetime.now(UTC):
        raise click.BadParameter(f"{moment.isoformat(' ')} is in the future. Check its time zone.")
    return moment


def parse_utc_moment(context: click.Context, option: Any, typed: str | None) -> datetime | None:
    """Any time. One without a zone is in UTC."""
    return _parse(typed, UTC)


def _parse(typed: str | None, default_zone: tzinfo | None) -> datetime | None:
    """Day and month in any order but ISO's are refused."""
    if typed is None:
        return None
    text, now = " ".join(typed.split()), datetime.now(UTC)
    try:
        span = _span(re.sub(r"(?i) ago$", "", text))
        if span is None:
            moment = datetime.fromisoformat(re.sub(r" ?(UTC|GMT)$", "Z", text.upper()))
        else:
            moment = now - span
        return moment.replace(tzinfo=moment.tzinfo or default_zone).astimezone(default_zone)
    except (ValueError, OverflowError):
        raise click.BadParameter(
            f"{typed!r} is not a time. Write a span such as 90m, 2h or 3d, or a date such as "
            f"{now:%Y-%m-%d} or {now:%Y-%m-%dT%H:%MZ}."
        ) from None


def _span(text: str) -> timedelta | None:
    parts = _SPAN_PART.findall(text)
    if not parts or _SPAN_PART.sub("", text):
        return None
    if any(unit == "M" or unit.lower() not in _UNIT_OF for _, unit in parts):  # M may be months.
        return None
    spans = (timedelta(**{_UNIT_OF[unit.lower()]: float(number)}) for number, unit in parts)
    return sum(spans, timedelta())
