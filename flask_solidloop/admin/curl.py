"""A wire event as a curl command, with shell variables where its credentials were."""

import re
from shlex import quote

from flask_solidloop.redaction import MASK
from flask_solidloop.store.models import Event
from flask_solidloop.store.states import EventKind

LONGEST_BODY = 100_000
"""Bytes. Linux takes 128 KiB in one argument."""

_SET_BY_CURL = ("accept-encoding", "connection", "content-length", "host", "transfer-encoding")
_KEY_HEADERS = ("authorization", "api-key", "x-api-key", "x-goog-api-key")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f]")
# Inside a JSON string these quotation marks would be escaped, so no user's text can match.
_MASKED_MEMBER = re.compile(rf'"(?!(?:content|text)")([\w-]+)":"{re.escape(MASK)}"', re.ASCII)


class _Variables:
    """Gives each credential a variable of its own. The first key is `$API_KEY`."""

    def __init__(self) -> None:
        self._taken: set[str] = set()

    def new(self, name: str, *, is_key: bool = False) -> str:
        wanted = re.sub(r"^\d|\W", "_", name.upper(), flags=re.ASCII)
        variable, number = "API_KEY" if is_key and "API_KEY" not in self._taken else wanted, 1
        while variable in self._taken:
            variable = f"{wanted}_{(number := number + 1)}"
        self._taken.add(variable)
        return variable


def body_file(event: Event) -> str:
    return f"event-{event.id}-request.json"


def command(event: Event, body: str) -> str | None:
    """The shell command that repeats the event's request, or `None` if it was not over HTTP."""
    if event.kind is not EventKind.MODEL and not event.request_headers:
        return None
    variables = _Variables()
    options = [
        _header(name, value, variables)
        for name, value in event.request_headers.items()
        if name.lower() not in _SET_BY_CURL and not _CONTROL.search(name + value)
    ]
    if event.method in ("GET", "DELETE"):
        options.insert(0, f"--request {event.method}")
    # The log names an MCP server, and does not hold its address.
    url = _url(event.url, variables) if event.kind is EventKind.MODEL else '"$MCP_URL"'
    lines = [f"curl --no-buffer --globoff --url {url}", *options]

    first, *rest = _MASKED_MEMBER.split(body)
    members = [(name, variables.new(f"PARAM_{name}")) for name in rest[::2]]
    filled = [quote(f'"{name}":"') + f'"${variable}"' + quote('"') for name, variable in members]
    # A terminal obeys the control characters in what is pasted, quoted or not.
    if len(body.encode()) <= LONGEST_BODY and not _CONTROL.search(body):
        pieces = (member + quote(text) for member, text in zip(filled, rest[1::2], strict=True))
        lines.append(f"--data-raw {quote(first)}{''.join(pieces)}")
    elif members:
        patterns = (quote(f's|"{name}":"{re.escape(MASK)}"|') for name, _ in members)
        edits = (f"-e {old}{new}'|'" for old, new in zip(patterns, filled, strict=True))
        lines = [f"sed {' '.join(edits)} {body_file(event)} |", *lines, "--data-binary @-"]
    else:
        lines.append(f"--data-binary @{body_file(event)}")
    return " \\\n  ".join(lines)


def _url(url: str, variables: _Variables) -> str:
    before, *rest = url.split(MASK)
    written = quote(before)
    for number, text in enumerate(rest, 1):
        if "?" in before:
            variable = variables.new(re.split("[?&]", before)[-1].rstrip("="), is_key=True)
        else:
            variable = f"PATH_SEGMENT_{number}"
        written, before = f'{written}"${variable}"{quote(text)}', before + text
    return written


def _header(name: str, value: str, variables: _Variables) -> str:
    if value == f"Basic {MASK}" and name.lower() == "authorization":
        return '--user "$BASIC_USER:$BASIC_PASSWORD"'
    if not value.endswith(MASK):
        return f"--header {quote(f'{name}: {value}')}"
    variable = variables.new(name, is_key=name.lower() in _KEY_HEADERS)
    if (name.lower(), variable) == ("authorization", "API_KEY"):
        return '--header "authorization: ${AUTHORIZATION:-Bearer $API_KEY}"'
    return f'--header {quote(f"{name}: {value.removesuffix(MASK)}")}"${variable}"'
