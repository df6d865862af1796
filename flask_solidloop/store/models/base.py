"""What our models share: the metadata, column types and groups of columns."""

from datetime import datetime, timedelta
from decimal import Decimal
from enum import StrEnum
from typing import Annotated, Any, cast
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column, object_session
from sqlalchemy.orm.exc import DetachedInstanceError

from flask_solidloop.store import subjects

SCHEMA = "solid_loop"

metadata = sa.MetaData(
    schema=SCHEMA,
    naming_convention={
        "pk": "%(table_name)s_pkey",
        "fk": "%(table_name)s_%(column_0_name)s_fkey",
        "uq": "%(table_name)s_%(column_0_N_name)s_key",
        "ck": "%(table_name)s_%(constraint_name)s",
    },
)

NOW = sa.func.clock_timestamp(type_=sa.DateTime(timezone=True))
"""The only clock. `now()` is the start of the transaction, which a long tool leaves far behind."""

JSON = postgresql.JSON(none_as_null=True)
"""For what is replayed to a model: JSONB would reorder its keys."""
JSONB = postgresql.JSONB(none_as_null=True)

Id = Annotated[int, mapped_column(sa.BigInteger, sa.Identity(), primary_key=True, sort_order=-1)]
Ref = Annotated[int, mapped_column(sa.BigInteger)]
Count = Annotated[int, mapped_column(sa.BigInteger, server_default="0")]
Seconds = Annotated[float, mapped_column(server_default="0")]
Flag = Annotated[bool, mapped_column(server_default=sa.false())]
Stamp = Annotated[datetime, mapped_column(server_default=NOW)]


def interval(span: timedelta) -> sa.ColumnElement[timedelta]:
    """In seconds. PostgreSQL adds days by the wall clock, which daylight saving time shifts."""
    return sa.func.make_interval(0, 0, 0, 0, 0, 0, span.total_seconds(), type_=sa.Interval)


def owner(table: str) -> Any:
    """A foreign key to the row that this one is deleted with."""
    return mapped_column(sa.BigInteger, sa.ForeignKey(f"{table}.id", ondelete="CASCADE"))


def one_of(states: type[StrEnum], name: str) -> Any:
    """A text column that a CHECK holds to the values of an enum."""
    kind = sa.Enum(
        states, native_enum=False, length=32, values_callable=lambda _: [*map(str, states)]
    )
    # PostgreSQL parses a table's CHECKs for every write, and one array is quicker than an IN list.
    known = f"{name} = ANY ('{{{','.join(states)}}}')"
    return mapped_column(kind, sa.CheckConstraint(known, name=f"known_{name}"))


def where_set(name: str, *columns: str, unique: bool = False) -> sa.Index:
    """An index of only those rows in which the first column is set."""
    is_set = sa.text(f"{columns[0]} IS NOT NULL")
    return sa.Index(name, *columns, unique=unique, postgresql_where=is_set)


class Base(DeclarativeBase):
    metadata = metadata
    type_annotation_map = {
        str: sa.Text,
        float: sa.Double,
        Decimal: sa.Numeric,
        datetime: sa.DateTime(timezone=True),
    }

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {(sa.inspect(self).identity or ['new'])[0]}>"

    @property
    def _session(self) -> Session:
        if session := object_session(self):
            return session
        raise DetachedInstanceError(f"{self!r} is in no session. Load it again with db.session.")


def id_of(row: Base) -> int:
    """The row's id, without the query that reading `row.id` makes after a commit."""
    return int((sa.inspect(row).identity or [vars(row).get("id", 0)])[0])


def table_of(model: type[Base]) -> sa.Table:
    return cast(sa.Table, model.__table__)


class Work:
    """The columns of a row that gets a job, and that a worker then claims. See `WorkRow`."""

    _due_at: Mapped[datetime | None] = mapped_column("due_at")
    _job_id: Mapped[UUID | None] = mapped_column("job_id")
    _waits_on: Mapped[str | None] = mapped_column("waits_on")
    _claim: Mapped[UUID | None] = mapped_column("claim")
    _lease_until: Mapped[datetime | None] = mapped_column("lease_until")
    """The claim's first lease. Renewals are in `workers`, where no caller holds a lock."""


class About:
    """A row that is about one of the host's rows."""

    subject_type: Mapped[str | None]
    subject_id: Mapped[str | None]

    @property
    def subject(self) -> Any:
        """The host's row, or `None` if there is none or it was deleted."""
        if self.subject_type is None or self.subject_id is None:
            return None
        return subjects.load(cast(Base, self)._session, self.subject_type, self.subject_id)


class Metered:
    tokens_prompt: Mapped[Count]
    tokens_completion: Mapped[Count]
    tokens_cached: Mapped[Count]
    tokens_cache_write: Mapped[Count]
    cost: Mapped[Decimal | None]
    """In dollars. `None` when no price is known."""

    @property
    def tokens_total(self) -> int:
        """The prompt and completion tokens together."""
        return self.tokens_prompt + self.tokens_completion
