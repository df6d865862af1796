"""The statements that every step runs. SQLAlchemy writes each once, and psycopg alone runs it.

That is a third of the cost of `Connection.execute`. SQLAlchemy's events do not see them, and
neither the host's JSON settings nor its time zone change what they write and read.
"""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC
from functools import cache
from typing import Any

import psycopg
import sqlalchemy as sa
from psycopg.types.json import set_json_dumps, set_json_loads

_DIALECT = sa.create_engine("postgresql+psycopg://").dialect

Convert = Callable[[Any], Any]


@dataclass(eq=False, slots=True)
class _Form:
    sql: str
    constants: dict[str, Any]
    dumpers: list[tuple[str, Convert]]

    def filled(self, values: dict[str, Any]) -> dict[str, Any]:
        values = self.constants | values
        for name, dump in self.dumpers:
            values[name] = dump(values[name])
        return values


class Compiled:
    """Values fill the statement's parameters, or choose the columns of an INSERT or an UPDATE."""

    def __init__(self, statement: sa.Select[Any] | sa.UpdateBase) -> None:
        self._statement = statement
        self._forms: dict[tuple[str, ...], _Form] = {}
        self._has_rows = len(statement.exported_columns) > 0
        self._loaders = [
            (index, load)
            for index, column in enumerate(statement.exported_columns)
            if (load := _loader(column.type))
        ]

    def run(self, connection: sa.Connection, values: dict[str, Any]) -> list[Any]:
        """Returns the rows, as plain sequences."""
        return self.run_each(connection, [values])

    def run_each(self, connection: sa.Connection, many: Sequence[dict[str, Any]]) -> list[Any]:
        """In one round trip. All have the same keys, and more than one cannot return rows."""
        form = self._forms.get(names := tuple(many[0])) or self._compile(names)
        if not connection.in_transaction():
            connection.begin()
        pooled = connection.connection
        driver: Any = pooled.dbapi_connection
        try:
            # A cursor that repeats its query keeps the adapters that it has looked up.
            cursor = pooled.info.get(form) or pooled.info.setdefault(form, _cursor(driver))
            if len(many) > 1:
                cursor.executemany(form.sql, map(form.filled, many))
            else:  # It is prepared, unless the host has turned that off.
                cursor.execute(form.sql, form.filled(many[0]), prepare=True)
            rows = cursor.fetchall() if self._has_rows else []
        except psycopg.Error as error:
            if is_lost := driver.closed:
                with suppress(sa.exc.DBAPIError):  # This has SQLAlchemy renew its whole pool.
                    connection.exec_driver_sql("SELECT 1")
            raise sa.exc.DBAPIError.instance(
                form.sql, None, error, psycopg.Error, connection_invalidated=is_lost
            ) from error
        return list(map(self._load, rows)) if self._loaders else rows

    def first_value(self, connection: sa.Connection, values: dict[str, Any]) -> Any:
        return self.run(connection, values)[0][0]

    def _compile(self, names: tuple[str, ...]) -> _Form:
        compiled = self._statement.compile(dialect=_DIALECT, column_keys=list(names))
        binds = compiled.bind_names
        self._forms[names] = form = _Form(
            str(compiled),
            {name: bind.effective_value for bind, name in binds.items() if not bind.required},
            [
                (name, dump)
                for bind, name in binds.items()
                if (dump := bind.type.dialect_impl(_DIALECT).bind_processor(_DIALECT))
            ],
        )
        return form

    def _load(self, row: tuple[Any, ...]) -> list[Any]:
        columns = list(row)
        for index, load in self._loaders:
            columns[index] = columns[index] and load(columns[index])
        return columns


def insert_row(connection: sa.Connection, table: sa.Table, values: dict[str, Any]) -> int:
    """Returns its id."""
    return int(_insert(table).first_value(connection, values))


def update_row(
    connection: sa.Connection, table: sa.Table, row_id: int, values: dict[str, Any]
) -> None:
    _update(table).run(connection, {"row_id": row_id, **values})


@cache
def _insert(table: sa.Table) -> Compiled:
    return Compiled(table.insert().returning(table.c.id))


@cache
def _update(table: sa.Table) -> Compiled:
    return Compiled(table.update().where(table.c.id == sa.bindparam("row_id")))


def _loader(kind: sa.types.TypeEngine[Any]) -> Convert | None:
    if isinstance(kind, sa.DateTime):
        # Python adds to and compares the times of one zone by the wall clock, which jumps.
        return lambda moment: moment.astimezone(UTC)
    return kind.enum_class if isinstance(kind, sa.Enum) else None


def _cursor(driver: psycopg.Connection[Any]) -> psycopg.Cursor[Any]:
    cursor = driver.cursor()
    set_json_dumps(json.dumps, cursor)
    set_json_loads(json.loads, cursor)
    return cursor
