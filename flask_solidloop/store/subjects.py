"""Names any mapped row by its table and primary key, and finds it again. Text is its own name."""

import json
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa
from flask import current_app
from pydantic import TypeAdapter
from pydantic_core import to_jsonable_python
from sqlalchemy.orm import InstanceState, Mapper, Session, mapperlib
from werkzeug.local import LocalProxy

from flask_solidloop.errors import ConfigurationError

TEXT = "(text)"
"""In place of a table, for a subject that has no row, such as a visitor."""
LONGEST_TEXT = 200


def unwrap(subject: Any) -> Any:
    """The row behind a proxy such as `current_user`."""
    return subject._get_current_object() if isinstance(subject, LocalProxy) else subject


def is_row(subject: Any) -> bool:
    return isinstance(sa.inspect(unwrap(subject), raiseerr=False), InstanceState)


def identify(subject: Any, *, by_key_alone: bool = False) -> tuple[str, str]:
    """The table names it, not the class, so that a model can be renamed or moved.

    With `by_key_alone`, `Customer(id=42)` stands for that row, which may be gone.
    """
    if isinstance(subject, str):
        if not (subject.strip() and subject.isprintable() and len(subject) <= LONGEST_TEXT):
            raise ValueError(f"Text as a subject takes 1 to {LONGEST_TEXT} printable characters.")
        return TEXT, str(subject)
    if not is_row(subject):
        raise TypeError(
            f"A subject is a row of one of your models, not {type(unwrap(subject)).__name__}. "
            "Pass the row itself, text for someone who has none, or None."
        )
    state: InstanceState[Any] = sa.inspect(unwrap(subject))
    if state.identity is None and state.session is not None:
        state.session.flush()
    identity = state.identity
    if identity is None and by_key_alone:
        identity = tuple(state.mapper.primary_key_from_instance(state.obj()))
    if identity is None or None in identity:
        raise ValueError("The subject has no primary key yet. Call db.session.add(subject) first.")
    return name_by_key(state.mapper, identity)


def name_by_key(mapper: Mapper[Any], primary_key: Sequence[Any]) -> tuple[str, str]:
    key = [str(part) for part in to_jsonable_python(primary_key, serialize_unknown=True)]
    return table_name(mapper), key[0] if len(key) == 1 else json.dumps(key)


def load(session: Session, subject_type: str, subject_id: str) -> Any:
    if subject_type == TEXT:
        return subject_id
    mapper = _find_mapper(subject_type)
    texts = [subject_id] if len(mapper.primary_key) == 1 else json.loads(subject_id)
    return session.get(mapper, tuple(map(_parse, mapper.primary_key, texts)))


def table_name(mapper: Mapper[Any]) -> str:
    """As `customer`, or `archive/customer` on the bind `archive`."""
    table: Any = mapper.base_mapper.local_table
    bind = table.metadata.info.get("bind_key") if isinstance(table, sa.Table) else None
    return f"{bind}/{table}" if bind else str(table)


def _find_mapper(table: str) -> Mapper[Any]:
    # The app's own models come first: another app in this process may have a table of this name.
    own = current_app.extensions["sqlalchemy"].Model.registry
    for registry in [own, *mapperlib._all_registries()]:
        for mapper in registry.mappers:
            if mapper.inherits is None and table_name(mapper) == table:
                return mapper
    raise ConfigurationError(
        f"No model maps the table {table!r}, which holds a subject. Import it when the app starts."
    )


def _parse(column: sa.ColumnElement[Any], text: str) -> Any:
    try:
        kind = column.type.python_type
    except NotImplementedError:  # A type of the host's own, which converts what it is given.
        return text
    return kind(text) if kind in (int, str) else TypeAdapter(kind).validate_python(text)
