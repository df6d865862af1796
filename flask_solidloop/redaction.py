"""Keeps credentials out of everything that is stored, logged or raised."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from urllib.parse import quote, unquote, urlsplit

MASK = "[redacted]"

# Placeholders such as "none" or "EMPTY", which local servers take, would mask ordinary words.
_SHORTEST_SECRET = 8
_CREDENTIAL = re.compile(
    r"cookie|credential|passw|secret|(authorization|signature|session-id|token|(?<!cache.)key)$"
    r"|(^|[^a-z])(auth|pass|pat|pwd)$|^(sig|code)$",
    re.I,
)
"""Names whose values are masked wherever they turn up."""
_SENSITIVE = re.compile(f"{_CREDENTIAL.pattern}|auth|signature", re.I)
"""Names whose values are masked in their own header or address."""


def credentials_in(value: object, *, is_one: bool = False) -> Iterator[str]:
    """Gateways and servers also take keys in a JSON body, which is logged."""
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from credentials_in(item, is_one=is_one or bool(_CREDENTIAL.search(str(name))))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from credentials_in(item, is_one=is_one)
    elif isinstance(value, str) and is_one:
        yield value


def _escapings(secret: str) -> Iterator[str]:
    """As it is, and as it stands in JSON or in an address."""
    yield secret
    for is_ascii in True, False:
        in_json = json.dumps(secret, ensure_ascii=is_ascii)[1:-1]
        # Some writers escape the slashes that a base64 key may have.
        yield from (in_json, in_json.replace("/", r"\/"))
    for safe in "", "/":
        yield quote(secret, safe, errors="replace")


class Redactor:
    """Masks the credentials of one request, wherever they turn up: servers echo them in errors."""

    def __init__(self, url: str, headers: Mapping[str, str], *secrets: str | None) -> None:
        address = urlsplit(url)
        pairs = [pair.partition("=")[::2] for pair in address.query.split("&")]
        found = [value for name, value in [*headers.items(), *pairs] if _CREDENTIAL.search(name)]
        found += filter(None, [address.password or address.username, *secrets])
        spellings = {s for value in found for s in (value, unquote(value), *value.split()[-1:])}
        masked = {each for s in spellings if len(s) >= _SHORTEST_SECRET for each in _escapings(s)}
        self._secrets = sorted(masked, key=len, reverse=True)

    def text(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, MASK)
        return text

    def body(self, body: bytes) -> bytes:
        for secret in self._secrets:
            body = body.replace(secret.encode(), MASK.encode())
        return body

    def headers(self, headers: Mapping[str, str]) -> dict[str, str]:
        return {
            name.lower(): MASK if _SENSITIVE.search(name) else self.text(value)
            for name, value in headers.items()
        }

    def url(self, url: str) -> str:
        try:
            address = urlsplit(url)
        except ValueError:  # A server's redirect may be malformed.
            return self.text(url.partition("?")[0].rpartition("@")[2])
        _, at, host = address.netloc.rpartition("@")
        pairs = (pair.partition("=") for pair in address.query.split("&"))
        query = "&".join(n + eq + (MASK if _SENSITIVE.search(n) else v) for n, eq, v in pairs)
        netloc = f"redacted@{host}" if at else host
        return self.text(address._replace(netloc=netloc, query=query).geturl())


@dataclass(slots=True)
class WireRecord:
    """One exchange with a model or a tool, already redacted. It is stored as an `Event`."""

    method: str
    url: str
    request: bytes
    request_headers: dict[str, str] = field(default_factory=dict)
    status_code: int | None = None
    response: bytes = b""
    response_headers: dict[str, str] = field(default_factory=dict)
    duration: float = 0.0
    error: str | None = None
