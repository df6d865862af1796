"""Collects writes, and sends them to PostgreSQL as one statement, in one round trip."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self, TypeAlias, cast

import sqlalchemy as sa

from flask_solidloop.store.queries.compiled import Compiled

MAX_WRITES = 16
"""In one statement. Each combination of writes is compiled and planned once, so they stay small."""

Template: TypeAlias = Callable[[Any, dict[str, Any]], sa.UpdateBase]
"""Builds a write from a table and an SQL expression for each value."""


@dataclass(eq=False, slots=True)
class _NewId:
    """Stands for the id of a row until its batch is sent. Only a `Batch` takes it as a value."""

    index: int
    inserted: int | None = None


_Shape: TypeAlias = tuple[Template, Any, tuple[tuple[str, int | None], ...]]
"""A write without its values. Each name comes with the write whose new id it takes, if any."""


def resolved(value: Any) -> Any:
    """Return the real id for one that `Batch.insert` returned, once sent. Other values pass."""
    return value.inserted or value if type(value) is _NewId else value


class Batch:
    """Writes that wait for `send`. As a context manager, it sends them on leaving the block."""

    def __init__(self, connection: sa.Connection) -> None:
        self._connection = connection
        self._shapes: list[_Shape] = []
        self._values: dict[str, Any] = {}
        self._new_ids: list[_NewId] = []
        self._updated: set[tuple[sa.Table, int]] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is None:
            self.send()

    @property
    def connection(self) -> sa.Connection:
        """The connection, after sending what waits, so that the next statement sees it."""
        self.send()
        return self._connection

    def insert(self, table: sa.Table, values: dict[str, Any]) -> int:
        """Add a row. Returns a stand-in for its id, which `resolved` turns into the real one."""
        self.add(_insert, table, values)
        self._new_ids.append(new_id := _NewId(len(self._shapes) - 1))
        return cast(int, new_id)

    def update(self, table: sa.Table, row_id: int, values: dict[str, Any]) -> None:
        # One statement can change a row only once.
        if (table, row_id) in self._updated or isinstance(row_id, _NewId):
            self.send()
        self.add(_update, table, {"id": row_id, **values})
        self._updated.add((table, row_id))

    def add(self, template: Template, table: Any, values: dict[str, Any]) -> None:
        """Add any write. It does not see what the other writes of this batch do."""
        if len(self._shapes) >= MAX_WRITES:
            self.send()
        index = len(self._shapes)
        names: list[tuple[str, int | None]] = []
        for name, value in values.items():
            if type(value) is _NewId and value.inserted is None:
                names.append((name, value.index))
            else:
                names.append((name, None))
                self._values[f"{name}_{index}_"] = resolved(value)
        self._shapes.append((template, table, tuple(names)))

    def send(self) -> None:
        if self._shapes:
            statement, values, new_ids = _compile(tuple(self._shapes)), self._values, self._new_ids
            self._shapes, self._values, self._new_ids, self._updated = [], {}, [], set()
            [returned] = statement.run(self._connection, values)
            for new_id in new_ids:
                new_id.inserted = returned[new_id.index]


@lru_cache(maxsize=256)
def _compile(shapes: tuple[_Shape, ...]) -> Compiled:
    """Make each write a `WITH` query, and select the one value that each returns."""
    results: list[sa.ScalarSelect[Any]] = []
    for index, (template, table, names) in enumerate(shapes):
        values = {
            name: sa.bindparam(f"{name}_{index}_") if source is None else results[source]
            for name, source in names
        }
        results.append(sa.select(template(table, values).cte(f"write_{index}")).scalar_subquery())
    return Compiled(sa.select(*results))


def _insert(table: sa.Table, values: dict[str, Any]) -> sa.Insert:
    return table.insert().values(values).returning(table.c.id)


def _update(table: sa.Table, values: dict[str, Any]) -> sa.Update:
    row_id = values.pop("id")
    return table.update().where(table.c.id == row_id).values(values).returning(table.c.id)
