"""Plain copies of locked rows. The engine changes their fields, and the difference is written.

The ORM would do the same at more than twice the cost of a step.
"""

from dataclasses import dataclass, fields
from datetime import datetime
from typing import Any, ClassVar, Self
from uuid import UUID

import sqlalchemy as sa

from flask_solidloop.store.queries.batch import Batch, resolved


@dataclass(eq=False)
class WorkRow:
    """A loop, a tool call or a callback: a row that gets a job, and that a worker then claims."""

    table: ClassVar[sa.Table]

    id: int
    due_at: datetime | None
    """When its job may run."""
    job_id: UUID | None
    """Only this job counts. Any other for the same row is stale, and does nothing."""
    claim: UUID | None
    """The token of the step that is working on it. Only that step may commit a result."""
    lease_until: datetime | None

    def __post_init__(self) -> None:
        self.stored = dict(vars(self))
        """The fields as the database has them."""

    @classmethod
    def new(cls, **values: Any) -> Self:
        """Make a row that has no id until it is written."""
        row = cls(**dict.fromkeys(cls.__match_args__))  # type: ignore[arg-type]
        vars(row).update(values)
        return row

    @classmethod
    def columns(cls) -> list[sa.Column[Any]]:
        return [cls.table.c[field.name] for field in fields(cls)]

    def changes(self) -> dict[str, Any]:
        current = vars(self)
        return {name: current[name] for name, was in self.stored.items() if current[name] != was}

    def write(self, batch: Batch, changes: dict[str, Any]) -> None:
        """Add its `changes` to the batch. Call `mark_stored` once that has been sent."""
        if self.id:
            batch.update(self.table, self.id, changes)
        else:
            self.id = changes["id"] = batch.insert(self.table, changes)

    def mark_stored(self, changes: dict[str, Any]) -> None:
        for name, value in changes.items():
            self.stored[name] = vars(self)[name] = resolved(value)

    def unclaim(self) -> None:
        self.claim = self.lease_until = None
