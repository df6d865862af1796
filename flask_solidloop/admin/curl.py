"""A wire event as a curl command, with shell variables where its credentials were."""

import re
from shlex import quote

from flask_solidloop.redaction import MASK
from flask_solidloop.store.models import Event
from flask_solidloop.store.states import EventKind

LONGEST_BODY = 100_000
"""Bytes. Linux takes 128 KiB in one argument."""

_SET_BY_CURL = ("accept-encoding", "connection", "content-length", "host", "transfer-encoding")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f]")


def body_file(event: Event) -> str:
    return f"event-{event.id}-request.json"


def command(event: Event, body: str) -> str | None:
    """The shell command that repeats the event's request, or `None` if it was not over HTTP."""
    if event.kind is EventKind.MODEL:
        url = _url(event.url)
    elif event.request_headers:
        url = '"$MCP_URL"'  # The log names a server, and does not hold its address.
    else:
        return None
    lines = [f"curl --no-buffer --globoff --url {url}"]
    if event.method in ("GET", "DELETE"):
        lines.append(f"--request {event.method}")
    for name, value in event.request_headers.items():
        if name.lower() not in _SET_BY_CURL and not _CONTROL.search(name + value):
            lines.append(f"--header {_header(name, value)}")
    # A terminal obeys the control characters in what is pasted, quoted or not.
    if len(body.encode()) > LONGEST_BODY or _CONTROL.search(body):
        lines.append(f"--data-binary @{body_file(event)}")
    else:
        lines.append(f"--data-raw {quote(body)}")
    return " \\\n  ".join(lines)


def _url(url: str) -> str:
    first, *rest = url.split(MASK)
    in_path = url.partition("?")[0].count(MASK)
    variables = [
        f"PATH_SEGMENT_{n}" if n <= in_path else "API_KEY" for n in range(1, len(rest) + 1)
    ]
    pieces = (f'"${name}"{quote(text)}' for name, text in zip(variables, rest, strict=True))
    return quote(first) + "".join(pieces)


def _header(name: str, value: str) -> str:
    if value != MASK:
        return quote(f"{name}: {value}")
    if name.lower() == "authorization":
        return '"authorization: Bearer $API_KEY"'
    is_providers_key = name.lower() in ("api-key", "x-api-key", "x-goog-api-key")
    variable = "API_KEY" if is_providers_key else re.sub(r"^\d|\W", "_", name.upper())
    return f'{quote(f"{name}: ")}"${variable}"'
