"""Keeps credentials out of everything that is stored, logged or raised."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar
from urllib.parse import quote, unquote, urlsplit

T = TypeVar("T")

MASK = "[redacted]"

# Placeholders such as "none" or "EMPTY", which local servers take, would mask ordinary words.
_SHORTEST_SECRET = 8
_LONG = 16
"""Characters. A path segment this long may be a key, and a value this long is no mere word."""
_SURELY_CREDENTIAL = re.compile(
    r"cookie|credential|passw|secret|(authorization|assertion|jwt|signature|session-id|token)$"
    r"|(api|access|private|subscription).?key$|(^|[^a-z])(auth|pass|pat|pwd)$",
    re.I,
)
_CREDENTIAL = re.compile(rf"{_SURELY_CREDENTIAL.pattern}|(?<!cache.)key$|^(sig|code)$", re.I)
"""Also names such as JIRA_PROJECT_KEY, which need not hold a secret."""
_SENSITIVE = re.compile(f"{_CREDENTIAL.pattern}|auth|signature", re.I)
"""Names whose values are masked in their own header or address, whoever sent them."""
_STANDARD_HEADER = re.compile(
    r"accept(-.+)?|connection|content-(type|length)|host|user-agent|(anthropic|openai)-beta"
    r"|(anthropic|mcp-protocol)-version",
    re.I,
)
_WORD = re.compile(r"[A-Z]+|[A-Z]?[a-z]+")
_GENERATED = re.compile(r"(?<![A-Za-z\d])(?=[A-Za-z]*\d)[A-Za-z\d]{10}|^(?=.*\d)(?=.*[a-z]).*[A-Z]")
_UUID = re.compile(r"[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}", re.I)


def credentials_in(value: object) -> Iterator[str]:
    """The credentials in a JSON value. Some servers take keys in a body, which is logged."""
    return (text for name, text in _named_values(value) if _CREDENTIAL.search(name))


def _named_values(value: object, name: str = "") -> Iterator[tuple[str, str]]:
    """Each string under its nearest name, or under an outer name that marks it as a credential."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            is_marked = _CREDENTIAL.search(name) and not _SURELY_CREDENTIAL.search(str(key))
            yield from _named_values(item, name if is_marked else str(key))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _named_values(item, name)
    elif isinstance(value, str):
        yield name, value
        if value.lstrip().startswith(("{", "[")):
            with suppress(ValueError, RecursionError):
                yield from _named_values(json.loads(value), name)


def _looks_generated(value: str) -> bool:
    return len(value) >= _LONG and " " not in value and bool(_GENERATED.search(value))


def _is_real_secret(name: str, value: str) -> bool:
    """Whether no ordinary text would hold it, as it may hold "postgres", or a project's key."""
    if _SURELY_CREDENTIAL.search(name):
        return len(value) >= _LONG or not _WORD.fullmatch(value)
    if _CREDENTIAL.search(name):
        return _looks_generated(value)
    is_id = name.lower().endswith("id") or _UUID.fullmatch(value)
    return _looks_generated(value) and not is_id


def _spellings(name: str, value: str) -> set[str]:
    """The forms in which a server may echo a header: without "Bearer", or one cookie of several."""
    parts = [pair.partition("=")[2] for pair in value.split(";")] if "ookie" in name else []
    parts = [part for part in parts if _looks_generated(part)]
    return {value, unquote(value), *value.split()[-1:], *parts}


def _longest_first(values: Iterable[str]) -> list[str]:
    escaped = {each for s in values if len(s) >= _SHORTEST_SECRET for each in _escapings(s)}
    return sorted(escaped, key=len, reverse=True)


def _masked(value: Any, secrets: list[str]) -> Any:
    if isinstance(value, str):
        for secret in secrets:
            value = value.replace(secret, MASK)
    elif isinstance(value, bytes):
        for secret in secrets:
            value = value.replace(secret.encode(errors="replace"), MASK.encode())
    elif secrets and isinstance(value, dict):
        return {_masked(key, secrets): _masked(item, secrets) for key, item in value.items()}
    elif secrets and isinstance(value, list):
        return [_masked(item, secrets) for item in value]
    return value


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
    """Masks the credentials of one request, wherever they turn up: servers echo them in errors.

    `url` is the address that the host gave. In `settings`, such as a program's environment, only
    the names tell which values are credentials.
    """

    def __init__(
        self, url: str, headers: Mapping[str, str], *secrets: str | None, settings: object = None
    ) -> None:
        address = urlsplit(url)
        self._own = {n.lower(): v for n, v in headers.items() if not _STANDARD_HEADER.fullmatch(n)}
        self._segments = [part for part in address.path.split("/") if len(part) >= _LONG]
        query = [dict([pair.partition("=")[::2]]) for pair in address.query.split("&")]
        given = {"secret": [address.password or address.username, *secrets]}
        named = [
            *_named_values([self._own, query, given]),
            *(pair for pair in _named_values(settings) if _CREDENTIAL.search(pair[0])),
            *(("path", segment) for segment in self._segments),
        ]
        found = [(name, each) for name, value in named for each in _spellings(name, value)]
        real = [value for name, value in found if _is_real_secret(name, value)]
        real += [address.path.rstrip("/")] if self._segments else []
        credentials = [value for name, value in found if _CREDENTIAL.search(name)]
        self._real = _longest_first(real)
        self._credentials = _longest_first([*real, *credentials])
        self._suspects = _longest_first([*real, *credentials, *self._own.values(), *self._segments])

    def result(self, value: T) -> T:
        """Mask only real secrets in a good result: text, bytes or JSON data."""
        masked: T = _masked(value, self._real)
        return masked

    def error(self, value: T) -> T:
        """Mask whatever may be a credential in an error: text, bytes or JSON data."""
        masked: T = _masked(value, self._suspects)
        return masked

    def text(self, text: str) -> str:
        return self.error(text)

    def body(self, body: T) -> T:
        """For the log of a body that may carry credentials. Other headers' values are left."""
        masked: T = _masked(body, self._credentials)
        return masked

    def headers(self, headers: Mapping[str, str]) -> dict[str, str]:
        return {
            name.lower(): f"Basic {MASK}"
            if name.lower() == "authorization" and value.startswith("Basic ")
            else MASK
            if _SENSITIVE.search(name) or self._own.get(name.lower()) == value
            else self.body(value)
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
        path = _masked(address.path, _longest_first(self._segments))
        return self.body(address._replace(netloc=netloc, path=path, query=query).geturl())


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
