"""The statements that every step runs. SQLAlchemy compiles each once, and psycopg alone runs it.

Through `Connection.execute` a turn costs a fifth more CPU time (see docs/performance.md).
SQLAlchemy's events do not see these statements, but a psycopg `cursor_factory` does. Neither the
host's JSON settings nor its time zone change what they write and read.
"""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC
from typing import Any

import psycopg
import sqlalchemy as sa
from psycopg.types.json import set_json_dumps, set_json_loads
from psycopg.types.numeric import Int8Dumper

# psycopg parses a query of over 50 named parameters anew each time, and one with $1, $2 never.
_NUMBERED = sa.create_engine("postgresql+psycopg://", paramstyle="numeric_dollar").dialect
_NAMED = sa.create_engine("postgresql+psycopg://").dialect

MAX_CURSORS = 64
"""For each connection. A cursor holds on to the values that it last sent and read."""
_CURSORS = "solidloop.cursors"

Convert = Callable[[Any], Any]


@dataclass(eq=False, slots=True)
class _Sql:
    """A statement compiled for one set of parameter names."""

    text: str
    constants: dict[str, Any]
    dumpers: list[tuple[str, Convert]]
    order: Sequence[str] | None
    """The name of each numbered parameter."""

    def parameters(self, values: dict[str, Any]) -> Any:
        values = self.constants | values
        for name, dump in self.dumpers:
            values[name] = dump(values[name])
        return values if self.order is None else [values[name] for name in self.order]


class Compiled:
    """Values fill the statement's parameters, or choose the columns of an INSERT or an UPDATE."""

    def __init__(self, statement: sa.Select[Any] | sa.UpdateBase) -> None:
        self._statement = statement
        self._sql: dict[tuple[object, ...], _Sql] = {}
        self._has_rows = len(statement.exported_columns) > 0
        self._loaders = [
            (index, load)
            for index, column in enumerate(statement.exported_columns)
            if (load := _loader(column.type))
        ]

    def run(self, connection: sa.Connection, values: dict[str, Any]) -> list[Any]:
        """Return the rows, as plain sequences."""
        return self.run_each(connection, [values])

    def run_each(self, connection: sa.Connection, many: Sequence[dict[str, Any]]) -> list[Any]:
        """Run it for each, in one round trip. All have the same keys, and only one returns rows."""
        if not connection.in_transaction():
            connection.begin()
        pooled = connection.connection
        driver: Any = pooled.dbapi_connection
        is_raw = driver.cursor_factory is psycopg.Cursor  # Otherwise the host's APM has set it.
        key = is_raw, *many[0]
        sql = self._sql.get(key) or self._sql.setdefault(key, self._compile(is_raw, list(many[0])))
        try:
            cursor = _cursor_for(sql, driver, pooled.info.setdefault(_CURSORS, {}))
            if len(many) > 1:
                cursor.executemany(sql.text, map(sql.parameters, many))
            else:  # It is prepared, unless the host has turned that off.
                cursor.execute(sql.text, sql.parameters(many[0]), prepare=True)
            rows = cursor.fetchall() if self._has_rows else []
        except psycopg.Error as error:
            if is_lost := driver.closed:
                with suppress(sa.exc.DBAPIError):  # This has SQLAlchemy renew its whole pool.
                    connection.exec_driver_sql("SELECT 1")
            raise sa.exc.DBAPIError.instance(
                sql.text, None, error, psycopg.Error, connection_invalidated=is_lost
            ) from error
        return list(map(self._load, rows)) if self._loaders else rows

    def first_value(self, connection: sa.Connection, values: dict[str, Any]) -> Any:
        return self.run(connection, values)[0][0]

    def _compile(self, is_raw: bool, names: list[str]) -> _Sql:
        dialect = _NUMBERED if is_raw else _NAMED
        compiled = self._statement.compile(dialect=dialect, column_keys=names)
        binds = compiled.bind_names
        return _Sql(
            str(compiled),
            {name: bind.effective_value for bind, name in binds.items() if not bind.required},
            [
                (name, dump)
                for bind, name in binds.items()
                if (dump := bind.type.dialect_impl(dialect).bind_processor(dialect))
            ],
            compiled.positiontup,
        )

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


def _cursor_for(sql: _Sql, driver: Any, kept: dict[_Sql, Any]) -> Any:
    """Keep a cursor for each statement, since one that repeats its query reuses its adapters."""
    if sql not in kept:
        if len(kept) >= MAX_CURSORS:
            kept.clear()
        kept[sql] = cursor = driver.cursor() if sql.order is None else psycopg.RawCursor(driver)
        set_json_dumps(json.dumps, cursor)
        set_json_loads(json.loads, cursor)
        # By default an int's type follows its size, and each mix of types is prepared anew.
        cursor.adapters.register_dumper(int, Int8Dumper)
    return kept[sql]
