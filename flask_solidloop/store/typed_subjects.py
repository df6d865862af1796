"""Reads a subject as a person types it: `customer:42`, `Customer 42`, `text:guest-7`."""

import re
from typing import Any

import sqlalchemy as sa
from flask_sqlalchemy import SQLAlchemy

from flask_solidloop.errors import did_you_mean
from flask_solidloop.store import subjects

_TYPED = re.compile(r"([^\s:#]+)[\s:#]+([^\0]+)")


def split(db: SQLAlchemy, text: str) -> tuple[str, str]:
    """The table and the key. A model's name stands for its table, in any case."""
    table, _, key = text.lstrip().partition(":")
    if key and _tables(db).get(table.lower(), table) == subjects.TEXT:
        return subjects.TEXT, key
    typed = _TYPED.fullmatch(text.strip())
    if not typed:
        raise ValueError(
            "A subject is a table or a model, and a key, such as customer:42. For one that is "
            "text, write text:guest-7."
        )
    return _tables(db).get(typed[1].lower(), typed[1]), typed[2]


def find(db: SQLAlchemy, text: str) -> Any:
    (table, key), tables = split(db, text), set(_tables(db).values()) - {subjects.TEXT}
    if table == subjects.TEXT:
        return key
    if table not in tables:
        raise ValueError(f"No model maps a table {table!r}. {did_you_mean(table, tables)}")
    try:
        with db.session.begin_nested():
            row = subjects.load(db.session(), table, key)
    except (ValueError, TypeError, sa.exc.DataError, sa.exc.InvalidRequestError):
        row = None  # It is no value of the key's type.
    if row is None:
        raise ValueError(f"The table {table!r} has no row with the key {key!r}.")
    return row


def _tables(db: SQLAlchemy) -> dict[str, str]:
    model: Any = db.Model
    named = {m.class_.__name__: subjects.table_name(m) for m in model.registry.mappers}
    named |= {table: table for table in named.values()}
    return {"text": subjects.TEXT} | {name.lower(): table for name, table in named.items()}
