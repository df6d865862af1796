"""Checks what the host passes to a verb, before anything is locked or written."""

import json
from datetime import datetime, timedelta
from typing import Any
from uuid import UUID

from pydantic_core import PydanticSerializationError, to_jsonable_python

from flask_solidloop import exact_json
from flask_solidloop.content import (
    MAX_FILES_BYTES,
    Attachment,
    Content,
    attachments_of,
    storable,
    storable_json,
    text_of,
)
from flask_solidloop.limits import FURTHEST, HIGHEST_PRIORITY, LARGEST_JSON
from flask_solidloop.store import subjects
from flask_solidloop.store.verb_protocol import When

LONGEST_MESSAGE = 10_000_000
LONGEST_KEY = 500
LONGEST_TENANT = 200
LONGEST_TITLE = 500


def content(given: Any) -> Content:
    parts = given if isinstance(given, list | tuple) else [given]
    for part in parts:
        if not isinstance(part, str | Attachment):
            raise TypeError(
                f"A message is text, or a list of text, Image and Document parts, not "
                f"{type(part).__name__}."
            )
    text = text_of(parts)
    if len(text) > LONGEST_MESSAGE:
        raise ValueError(f"A message takes up to {LONGEST_MESSAGE:,} characters. Send less.")
    if (size := sum(len(part.data) for part in attachments_of(parts))) > MAX_FILES_BYTES:
        raise ValueError(
            f"A message's files take up to {MAX_FILES_BYTES >> 20} MiB together, and these have "
            f"{size / 2**20:,.1f}. Send fewer or smaller ones."
        )
    if size:
        return list(parts)
    if not text.strip():
        raise ValueError("The message is empty. Pass what the model is to answer.")
    return text


def key(given: Any) -> str | None:
    return _identifier(given, "key", LONGEST_KEY)


def tenant(given: Any) -> str | None:
    return _identifier(given, "tenant", LONGEST_TENANT)


def _identifier(given: Any, name: str, longest: int) -> str | None:
    if given is None:
        return None
    if not isinstance(given, str | int | UUID):
        raise TypeError(f"{name}= takes text, a number or a UUID, not {type(given).__name__}.")
    if not 0 < len(text := str(given)) <= longest:
        raise ValueError(f"{name}= takes 1 to {longest} characters, or None for no {name}.")
    return storable(text)


def priority(given: Any) -> int:
    if not isinstance(given, int | None):
        raise TypeError(f"priority= takes a whole number, not {type(given).__name__}.")
    if abs(given or 0) > HIGHEST_PRIORITY:
        raise ValueError(f"priority= takes a number within {HIGHEST_PRIORITY:,} of zero.")
    return int(given or 0)


def title(given: Any) -> str | None:
    return None if given is None else storable(str(given)[:LONGEST_TITLE])


def when(given: Any) -> When:
    if not isinstance(given, datetime | timedelta | None):
        raise TypeError(f"at= takes a datetime or a timedelta, not {type(given).__name__}.")
    if isinstance(given, datetime) and given.utcoffset() is None:
        raise ValueError("at= needs a time zone, as in datetime.now(UTC). Or pass a timedelta.")
    ahead = given - datetime.now(given.tzinfo) if isinstance(given, datetime) else given
    if ahead and abs(ahead) > FURTHEST:
        raise ValueError("at= is over 100 years away. Pass a nearer time.")
    return given


def json_object(given: Any, name: str) -> dict[str, Any]:
    """Dates, decimals and Pydantic models become what JSON has for them."""
    try:
        value = storable_json(to_jsonable_python(storable_json(given)))
        size = len(json.dumps(value, allow_nan=False, ensure_ascii=False))
    except (PydanticSerializationError, ValueError, RecursionError) as error:
        raise ValueError(f"{name} cannot be stored as JSON: {error}") from None
    if not isinstance(value, dict):
        raise TypeError(f"{name} takes a dict, not {type(given).__name__}.")
    if size > LARGEST_JSON:
        raise ValueError(f"{name} takes up to {LARGEST_JSON:,} characters of JSON. Store less.")
    return value


def arguments(given: Any) -> dict[str, Any]:
    """A person's edit of a call. Unlike `json_object`, it keeps every digit of a number."""
    json_object(given, "arguments=")
    text = exact_json.dumps(storable_json(given), default=to_jsonable_python)
    edit: dict[str, Any] = exact_json.loads(text)
    return edit


def person(given: Any) -> str | None:
    """A row goes by its table and key, since its `str` may hold anything."""
    if given is None:
        return None
    if subjects.is_row(given):
        return name_of(subjects.identify(given))
    return storable(str(given)[:LONGEST_TITLE])


def name_of(subject: tuple[str, str]) -> str:
    return storable(" ".join(subject)[:LONGEST_TITLE])
