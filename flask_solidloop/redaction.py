"""Keeps credentials out of everything that is stored, logged or raised."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

MASK = "[redacted]"

# Placeholders such as "none" or "EMPTY", which local servers take, would mask ordinary words.
_SHORTEST_SECRET = 8
_SENSITIVE = re.compile(
    r"auth|cookie|credential|passw|secret|signature|(key|token|session-id)$|^(sig|code)$", re.I
)


class Redactor:
    """Masks the credentials of one request, wherever they turn up: servers echo them in errors."""

    def __init__(self, url: str, headers: Mapping[str, str], *secrets: str | None) -> None:
        address = urlsplit(url)
        pairs = [pair.partition("=")[::2] for pair in address.query.split("&")]
        found = [value for name, value in [*headers.items(), *pairs] if _SENSITIVE.search(name)]
        found += filter(None, [address.password or address.username, *secrets])
        spellings = {s for value in found for s in (value, unquote(value), *value.split()[-1:])}
        # Some JSON writers escape the slashes that a base64 key may have.
        spellings |= {s.replace("/", r"\/") for s in spellings}
        self._secrets = sorted(
            (s for s in spellings if len(s) >= _SHORTEST_SECRET), key=len, reverse=True
        )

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
        address = urlsplit(url)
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
