"""The statements that every step runs. SQLAlchemy writes each once, and psycopg alone runs it.

That is a third of the cost of `Connection.execute`. SQLAlchemy's events do not see them, and
neither the host's JSON settings nor its time zone change what they write and read.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC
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
        form = self._forms.get(names := tuple(values)) or self._compile(names)
        values = form.constants | values
        for name, dump in form.dumpers:
            values[name] = dump(values[name])
        if not connection.in_transaction():
            connection.begin()
        pooled = connection.connection
        driver: Any = pooled.dbapi_connection
        try:
            # A cursor that repeats its query keeps the adapters that it has looked up.
            cursor = pooled.info.get(form) or pooled.info.setdefault(form, _cursor(driver))
            cursor.execute(form.sql, values, prepare=True)  # Unless the host has turned that off.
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
