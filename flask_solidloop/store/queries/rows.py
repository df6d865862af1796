"""Plain copies of locked rows. The engine changes their fields and saves the difference.

The ORM would do the same at more than twice the cost of a step.
"""

from dataclasses import dataclass, fields
from datetime import datetime
from typing import Any, ClassVar, Self
from uuid import UUID

import sqlalchemy as sa

from flask_solidloop.store.queries.compiled import insert_row, update_row


@dataclass(eq=False)
class WorkRow:
    """A row that a job is rung for, and that a worker then claims."""

    table: ClassVar[sa.Table]

    id: int
    due_at: datetime | None
    job_id: UUID | None
    claim: UUID | None
    lease_until: datetime | None

    def __post_init__(self) -> None:
        self._saved = dict(vars(self))

    @classmethod
    def new(cls, **values: Any) -> Self:
        """A row that `save` inserts as it is by then, and that has no id before."""
        row = cls(**dict.fromkeys(cls.__match_args__))  # type: ignore[arg-type]
        vars(row).update(values)
        return row

    @classmethod
    def columns(cls) -> list[sa.Column[Any]]:
        return [cls.table.c[field.name] for field in fields(cls)]

    def changes(self) -> dict[str, Any]:
        current = vars(self)
        return {name: current[name] for name, was in self._saved.items() if current[name] != was}

    def saved(self, name: str) -> Any:
        return self._saved[name]

    def save(self, connection: sa.Connection) -> dict[str, Any]:
        if changes := self.changes():
            if self.id:
                update_row(connection, self.table, self.id, changes)
            else:
                self.id = changes["id"] = insert_row(connection, self.table, changes)
            self._saved |= changes
        return changes

    def unclaim(self) -> None:
        self.claim = self.lease_until = None
