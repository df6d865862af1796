"""What workers keep for each other. None of it is public."""

from datetime import datetime
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import ARRAY
from sqlalchemy.orm import Mapped, mapped_column

from flask_solidloop.store.models.base import (
    Base,
    Count,
    Flag,
    Id,
    Ref,
    Stamp,
    Work,
    metadata,
    owner,
    where_set,
)


class Worker(Base):
    """A worker process. No long transaction locks its row, so renewing its leases never waits."""

    __tablename__ = "workers"

    id: Mapped[UUID] = mapped_column(primary_key=True)
    hostname: Mapped[str]
    pid: Mapped[int]
    queues: Mapped[list[str]] = mapped_column(ARRAY(sa.Text))
    threads: Mapped[int]
    held: Mapped[list[UUID]] = mapped_column(ARRAY(sa.Uuid))
    """The claims whose leases last until `alive_until`."""
    alive_until: Mapped[datetime]
    started_at: Mapped[Stamp]
    seen_at: Mapped[Stamp]
    reaped_at: Mapped[datetime | None]
    server_started_at: Mapped[datetime | None]
    """Names the PostgreSQL server on which it holds its advisory lock. `None` behind a pooler."""
    is_dead: Mapped[Flag]
    """Another worker has found that lock free. Its claims need not wait for their leases."""


class Callback(Base, Work):
    """A pending run of a hook that follows a commit, deleted once that has returned."""

    __tablename__ = "callbacks"
    __table_args__ = (
        sa.CheckConstraint("(claim IS NULL) = (lease_until IS NULL)", name="claim_has_a_lease"),
        sa.Index("callbacks_by_loop", "loop_id"),
    )

    id: Mapped[Id]
    loop_id: Mapped[int] = owner("loops")
    hook: Mapped[str]
    tool_call_id: Mapped[Ref | None]
    attempts: Mapped[Count]
    error: Mapped[str | None]
    """Why the last attempt failed. With neither a job nor a claim, it has been given up."""
    created_at: Mapped[Stamp]


class BusinessKey(Base):
    """One value of a tool's `key=`. It outlives its call, so that the act is never repeated."""

    __tablename__ = "business_keys"
    __table_args__ = (
        where_set("business_keys_by_call", "call_id"),
        sa.Index("business_keys_awaited", "key", postgresql_where=sa.text("has_waiters")),
    )

    key: Mapped[UUID] = mapped_column(primary_key=True)
    """A digest of the tenant and the key."""
    call_id: Mapped[Ref | None]
    """The call that has it. `None` if no call has had an effect. One that no longer exists, or a
    negative id, leaves the outcome unknown."""
    has_succeeded: Mapped[Flag]
    has_waiters: Mapped[Flag]


class ScheduleState(Base):
    """Where one `Agent.schedule` stands. The worker that locks the row starts the tick's loop."""

    __tablename__ = "schedules"

    agent: Mapped[str] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(primary_key=True)
    timing: Mapped[str]
    """The expression and the time zone that `next_at` follows from."""
    next_at: Mapped[datetime]
    last_at: Mapped[datetime | None]
    last_loop_id: Mapped[Ref | None]


last_reap = sa.Table(
    "last_reap",
    metadata,
    sa.Column("id", sa.Boolean, primary_key=True, server_default=sa.true()),
    sa.Column("ran_at", sa.DateTime(timezone=True), nullable=False),
    sa.CheckConstraint("id", name="one_row"),
)

# The text of turns in flight, in chunks that start `start` characters in. It is best effort, so it
# skips the write-ahead log.
live_text = sa.Table(
    "live_text",
    metadata,
    sa.Column("message_id", sa.BigInteger, primary_key=True),
    sa.Column("kind", sa.Text, primary_key=True),
    sa.Column("start", sa.Integer, primary_key=True),
    sa.Column("text", sa.Text, nullable=False),
    prefixes=["UNLOGGED"],
)

# What running calls have told `ctx.progress`. A row counts only while its claim stands.
live_progress = sa.Table(
    "live_progress",
    metadata,
    sa.Column("call_id", sa.BigInteger, primary_key=True, autoincrement=False),
    sa.Column("claim", sa.Uuid, nullable=False),
    sa.Column("lineage", ARRAY(sa.BigInteger), nullable=False),
    sa.Column("message", sa.Text, nullable=False),
    sa.Column("done", sa.Double),
    sa.Column("total", sa.Double),
    prefixes=["UNLOGGED"],
)
