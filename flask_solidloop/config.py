"""The `SOLIDLOOP_*` settings of an app, checked once."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, Self, get_args

import sqlalchemy as sa
from pydantic import BeforeValidator, Field, PlainValidator, TypeAdapter

from flask_solidloop.errors import ConfigurationError, did_you_mean
from flask_solidloop.limits import in_seconds

PREFIX = "SOLIDLOOP_"


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError  # Pydantic would read it as 0 or 1.
    return in_seconds(value)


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


def _keys(value: Any) -> tuple[str, ...]:
    keys = value.replace(",", " ").split() if isinstance(value, str) else value
    if not isinstance(keys, list | tuple) or not all(isinstance(key, str) for key in keys):
        raise ValueError
    if not keys or min(len(key.strip()) for key in keys) < 32:
        raise ValueError
    return tuple(key.strip() for key in keys)


def _spelled_none(value: Any) -> Any:
    """The environment has no `None`, so its spellings count."""
    return None if str(value).strip().lower() in ("", "none", "null") else value


_OR_NONE = BeforeValidator(_spelled_none)
_SECONDS = "a number of seconds above zero or a timedelta"

Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_number)]
Interval = Annotated[Seconds, Field(gt=0)]
Count = Annotated[int, Field(ge=0), BeforeValidator(_number)]
Path = Annotated[str, PlainValidator(_path)]
Database = Annotated[sa.URL, PlainValidator(_database)]
Keys = Annotated[tuple[str, ...], PlainValidator(_keys)]
Retention = Annotated[Interval | None, _OR_NONE, f"{_SECONDS}, or None to keep all"]


@dataclass(frozen=True)
class Settings:
    """Each annotation ends with what the error for a bad value says that it must be."""

    admin_prefix: Annotated[
        Path | None, _OR_NONE, 'a path such as "/solidloop", or None for no admin'
    ] = "/solidloop"
    lease_seconds: Annotated[Interval, _SECONDS] = 15
    reap_interval: Annotated[
        Interval | None, _OR_NONE, f"{_SECONDS}, or None to leave it to the command"
    ] = 3
    requeue_after: Annotated[Interval, _SECONDS] = 60
    max_reclaims: Annotated[Count, Field(gt=0), "a whole number above zero"] = 5
    shutdown_seconds: Annotated[Seconds, "a number of seconds or a timedelta"] = 25
    max_streams: Annotated[Count, "a whole number, or 0 to have all viewers poll"] = 200
    direct_database_uri: Annotated[
        Database | None, _OR_NONE, "a URL such as postgresql+psycopg://host/name"
    ] = field(default=None, repr=False)
    encryption_keys: Annotated[
        Keys | None, _OR_NONE, "a list of random texts of 32 characters or more, the newest first"
    ] = field(default=None, repr=False)
    event_retention: Retention = None
    mcp_inbound_session_retention: Retention = None
    loop_retention: Retention = None
    trace_content: Annotated[bool, "True or False"] = False

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        types: dict[str, Any] = {each.name: each.type for each in fields(cls)}
        values: dict[str, Any] = {}
        for key in (key for key in config if key.startswith(PREFIX)):
            name = key.removeprefix(PREFIX).lower()
            if name not in types:
                known = [PREFIX + name.upper() for name in types]
                raise ConfigurationError(f"{key} is not a setting. {did_you_mean(key, known)}")
            try:
                values[name] = TypeAdapter(types[name]).validate_python(config[key])
            except (ValueError, sa.exc.ArgumentError):
                wanted = get_args(types[name])[-1]
                given = "" if name.endswith(("uri", "keys")) else f", not {config[key]!r}"
                raise ConfigurationError(f"{key} must be {wanted}{given}.") from None
        return cls(**values)
