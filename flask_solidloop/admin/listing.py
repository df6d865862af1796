"""A list that is filtered by the query string and paged by id, in a time that does not grow."""

import re
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa
from flask import abort, request, url_for

from flask_solidloop.admin import rights
from flask_solidloop.admin.rendering import db
from flask_solidloop.errors import did_you_mean

PAGE = 50
WINDOW = 5000
"""The rows that one statement scans for a filter that has no index."""
SCAN_SECONDS = 0.3
"""Then the page shows what it has found, and offers to go on."""
LONGEST_VALUE = 500

Condition = sa.ColumnElement[bool]


@dataclass(frozen=True)
class Filter:
    name: str
    condition: Callable[[str], Condition]
    """It raises `ValueError` for a value that makes no sense."""
    hint: str = ""
    choices: Sequence[str] = ()
    is_indexed: bool | Collection[str] = False
    """Or the choices for which it is."""
    note: str = ""
    """What the page says while it is in use."""

    def has_index(self) -> bool:
        if isinstance(self.is_indexed, bool):
            return self.is_indexed
        return argument(self.name, among(self.choices)) in self.is_indexed


@dataclass(frozen=True)
class Page:
    filters: Sequence[Filter]
    chosen: dict[str, str]
    rows: Sequence[Any]
    older_than: int | None
    is_first: bool
    had_to_scan: bool

    @property
    def was_cut_short(self) -> bool:
        return self.older_than is not None and len(self.rows) < PAGE

    def url(self, before: int | None = None) -> str:
        arguments: dict[str, Any] = self.chosen | {"before": before}
        return url_for(str(request.endpoint), **arguments)


def row_id(text: str) -> int:
    if not (digits := re.fullmatch(r"#?([0-9]{1,18})", text.strip())):
        raise ValueError("It takes an id, such as 42.")
    return int(digits[1])


def argument(name: str, read: Callable[[str], Any]) -> Any:
    """One value of the query string, parsed by `read`. `None` if absent, and a 400 if bad."""
    if not (text := request.args.get(name, "").strip()):
        return None
    try:
        if len(text) > LONGEST_VALUE or "\0" in text:
            raise ValueError(f"It takes up to {LONGEST_VALUE} characters of text.")
        return read(text)
    except ValueError as error:
        abort(400, f"The value of {name!r} is not valid. {error}")


def among(choices: Iterable[str]) -> Callable[[str], str]:
    def read(text: str) -> str:
        if (choice := text.lower().replace(" ", "_")) not in choices:
            raise ValueError(did_you_mean(choice, map(str, choices)))
        return choice

    return read


def one_of(
    column: Any, states: Iterable[str], *, is_indexed: bool | Collection[str] = False
) -> Filter:
    choices = [str(state) for state in states]
    return Filter(column.name, lambda text: column == among(choices)(text), "", choices, is_indexed)


def by_id(name: str, column: Any) -> Filter:
    return Filter(name, lambda text: column == row_id(text), "42", is_indexed=True)


def conditions(filters: Sequence[Filter]) -> dict[str, Condition]:
    """Those that the query string gives, by their names."""
    read = {each.name: argument(each.name, each.condition) for each in filters}
    return {name: condition for name, condition in read.items() if condition is not None}


def page_of(rows: sa.Select[Any], key: Any, filters: Sequence[Filter]) -> Page:
    """One page of the rows that match the query string's filters, the newest first.

    It holds only the rows of the operator's tenants.
    """
    given = conditions(filters)
    indexed = [given[each.name] for each in filters if each.name in given and each.has_index()]
    order = key.desc()
    if "loop" in given:  # It has few rows. Left a choice, the planner may walk all ids for them.
        indexed, order = [given["loop"]], (key + 0).desc()
    must_scan = len(given) > min(len(indexed), 1)

    rows = rows.where(own := rights.visible(key.table))
    if rights.operator().tenants is not None and "loop" not in given:
        indexed += [own] if "tenant" in key.table.c else []
        must_scan = bool(given) or not indexed

    before = start = argument("before", row_id)
    found: list[Any] = []
    deadline = time.monotonic() + SCAN_SECONDS
    while True:
        ahead = [] if before is None else [key < before]
        ids = sa.select(key).where(*ahead).order_by(order)
        before = _end_of_window(ids, indexed) if must_scan else None
        window = rows.where(*ahead, *given.values(), *([key >= before] if before else []))
        found += db().execute(window.order_by(order).limit(PAGE + 1 - len(found)))
        if len(found) > PAGE or before is None or time.monotonic() > deadline:
            break

    chosen = {name: request.args[name].strip() for name in given}
    older_than = found[PAGE - 1].id if len(found) > PAGE else before
    return Page(filters, chosen, found[:PAGE], older_than, start is None, must_scan)


def _end_of_window(ids: sa.Select[Any], indexed: Sequence[Condition]) -> int | None:
    """The lowest id of the next `WINDOW` rows on the most selective index; `None` if fewer."""
    last = ids.offset(WINDOW - 1).limit(1)
    return min(db().scalar(last.where(each)) or 0 for each in indexed or [sa.true()]) or None
