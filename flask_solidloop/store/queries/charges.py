"""Appends to the ledger, and sums it."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from flask_solidloop.llm.chat import Usage
from flask_solidloop.store.models import Charge
from flask_solidloop.store.models.base import table_of
from flask_solidloop.store.queries.batch import Batch
from flask_solidloop.store.queries.rows import LoopRow

table = table_of(Charge)

GROUPS: dict[str, sa.ColumnElement[Any]] = {
    "tenant": table.c.tenant,
    "agent": table.c.agent,
    "model": table.c.model,
    "day": sa.cast(sa.func.timezone(sa.literal_column("'UTC'"), table.c.created_at), sa.Date),
}
_TOKENS = ("tokens_prompt", "tokens_completion", "tokens_cached", "tokens_cache_write")
SUMS: dict[str, sa.ColumnElement[Any]] = {
    "requests": sa.func.count(),
    "unpriced": sa.func.count().filter(table.c.cost.is_(None)),
    "estimated": sa.func.count().filter(table.c.is_estimate),
    **{
        name: sa.cast(sa.func.coalesce(sa.func.sum(table.c[name]), 0), sa.BigInteger)
        for name in _TOKENS
    },
    "cost": sa.func.trim_scale(sa.func.sum(table.c.cost)),
}


@dataclass(slots=True)
class NewCharge:
    """One request of a turn that has yet to commit."""

    model: str
    usage: Usage
    cost: Decimal | None
    is_estimate: bool


@dataclass(frozen=True, kw_only=True)
class UsageRow:
    """What one group of model requests used. Of the first four, only those in `by` are set.

    Args:
        tenant: `None` also for the loops that have none.
        agent: The agent's name.
        model: The model that answered, or else the one that was asked.
        day: In UTC.
        requests: All that were charged for.
        unpriced: Those with no known price. `cost` leaves them out.
        estimated: Those whose tokens or cost are our estimate.
        tokens_prompt: All that the model read, the cache's reads and writes included.
        tokens_completion: All that it wrote.
        tokens_cached: Read from the provider's cache.
        tokens_cache_write: Written to the provider's cache.
        cost: In dollars. `None` if no request has a price.
    """

    tenant: str | None = None
    agent: str | None = None
    model: str | None = None
    day: date | None = None
    requests: int
    unpriced: int
    estimated: int
    tokens_prompt: int
    tokens_completion: int
    tokens_cached: int
    tokens_cache_write: int
    cost: Decimal | None


def append(batch: Batch, loop: LoopRow, message_id: int, new: Sequence[NewCharge]) -> None:
    """Add a turn's charges. Those that an earlier commit has added stay as they are."""
    for number, charge in enumerate(new):
        used = charge.usage
        tokens = used.prompt, used.completion, used.cached, used.cache_write
        row: dict[str, Any] = dict(zip(_TOKENS, tokens, strict=True))
        row |= {"message_id": message_id, "number": number}
        row |= {"tenant": loop.tenant, "agent": loop.agent, "model": charge.model}
        row |= {"cost": charge.cost, "is_estimate": charge.is_estimate}
        batch.add(_insert_once, table, row)


def exist_for(connection: sa.Connection, message_id: int) -> bool:
    return bool(connection.scalar(sa.select(sa.exists().where(table.c.message_id == message_id))))


def sums(
    connection: sa.Connection,
    by: Sequence[str],
    since: datetime | None,
    until: datetime | None,
    tenant: str | None,
    *conditions: sa.ColumnElement[bool],
) -> list[UsageRow]:
    groups = [GROUPS[name].label(name) for name in by]
    query = sa.select(*groups, *(each.label(name) for name, each in SUMS.items()))
    if since:
        query = query.where(table.c.created_at >= since)
    if until:
        query = query.where(table.c.created_at < until)
    if tenant is not None:
        query = query.where(table.c.tenant == tenant)
    rows = connection.execute(query.where(*conditions).group_by(*groups).order_by(*groups))
    return [UsageRow(**row) for row in rows.mappings()]


def _insert_once(table: sa.Table, values: dict[str, Any]) -> sa.Insert:
    return insert(table).values(values).on_conflict_do_nothing().returning(table.c.number)
