"""The `SOLIDLOOP_*` settings of an app, checked once."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from math import isfinite
from typing import Any, Self

import sqlalchemy as sa
from pydantic import TypeAdapter

from flask_solidloop.errors import ConfigurationError, did_you_mean
from flask_solidloop.limits import in_seconds

PREFIX = "SOLIDLOOP_"


@dataclass(frozen=True)
class Settings:
    admin_prefix: str | None = "/solidloop"
    lease_seconds: float = 15
    reap_interval: float | None = 3
    requeue_after: float = 60
    max_reclaims: int = 5
    shutdown_seconds: float = 25
    max_streams: int = 200
    direct_database_uri: sa.URL | None = field(default=None, repr=False)
    event_retention: float | None = None
    mcp_inbound_session_retention: float | None = None
    loop_retention: float | None = None
    trace_content: bool = False

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        values = {}
        for key in (key for key in config if key.startswith(PREFIX)):
            name = key.removeprefix(PREFIX).lower()
            if name not in _READERS:
                known = [PREFIX + name.upper() for name in _READERS]
                raise ConfigurationError(f"{key} is not a setting. {did_you_mean(key, known)}")
            read, wanted = _READERS[name]
            try:
                values[name] = read(config[key])
            except (TypeError, ValueError, OverflowError, sa.exc.ArgumentError):
                given = "" if name.endswith("uri") else f", not {config[key]!r}"
                raise ConfigurationError(f"{key} must be {wanted}{given}.") from None
        return cls(**values)


def _span(value: Any) -> float:
    seconds = float(in_seconds(value))
    if isinstance(value, bool) or not isfinite(seconds) or seconds < 0:
        raise ValueError
    return seconds


def _interval(value: Any) -> float:
    if not (seconds := _span(value)):
        raise ValueError
    return seconds


def _count(value: Any) -> int:
    if not (count := _interval(value)).is_integer():
        raise ValueError
    return int(count)


def _whole(value: Any) -> int:
    return _count(value) if _span(value) else 0


def _path(value: Any) -> str | None:
    if str(value).strip().lower() in ("false", "off", "no"):
        return None
    if not isinstance(value, str) or not value.strip(" /") or set(value.strip()) & set(":?#<> "):
        raise ValueError
    return "/" + value.strip(" /")


def _database(value: Any) -> sa.URL:
    url = sa.make_url(value.strip() if isinstance(value, str) else value)
    if not url.drivername.startswith("postgres"):
        raise ValueError
    return url.set(drivername="postgresql+psycopg")


def _or_none(read: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """The environment has no `None`, so its spellings count."""
    return lambda value: None if str(value).strip().lower() in ("", "none", "null") else read(value)


_SECONDS = "a number of seconds above zero or a timedelta"
_RETENTION = (_or_none(_interval), f"{_SECONDS}, or None to keep all")
_READERS: dict[str, tuple[Callable[[Any], Any], str]] = {
    "admin_prefix": (_or_none(_path), 'a path such as "/solidloop", or None for no admin'),
    "lease_seconds": (_interval, _SECONDS),
    "reap_interval": (_or_none(_interval), f"{_SECONDS}, or None to leave it to the command"),
    "requeue_after": (_interval, _SECONDS),
    "max_reclaims": (_count, "a whole number above zero"),
    "shutdown_seconds": (_span, "a number of seconds or a timedelta"),
    "max_streams": (_whole, "a whole number, or 0 to have all viewers poll"),
    "direct_database_uri": (_or_none(_database), "a URL such as postgresql+psycopg://host/name"),
    "event_retention": _RETENTION,
    "mcp_inbound_session_retention": _RETENTION,
    "loop_retention": _RETENTION,
    "trace_content": (TypeAdapter(bool).validate_python, "True or False"),
}
