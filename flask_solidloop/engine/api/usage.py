"""`solidloop.usage`: checks what was asked for, and sums the ledger."""

from collections.abc import Iterable
from datetime import UTC, date, datetime, time

from flask_solidloop.engine.api import inputs
from flask_solidloop.engine.runtime import Runtime
from flask_solidloop.errors import did_you_mean
from flask_solidloop.store.queries import charges


def usage(
    runtime: Runtime,
    since: date | None,
    until: date | None,
    tenant: object,
    by: str | Iterable[str],
) -> list[charges.UsageRow]:
    start, end, names = _moment("since", since), _moment("until", until), groups(by)
    if start and end and start > end:
        raise ValueError(f"`since` ({start}) is after `until` ({end}). Swap them.")
    connection = runtime.db.session.connection()
    runtime.require_schema(connection)
    return charges.sums(connection, names, start, end, inputs.tenant(tenant))


def groups(by: str | Iterable[str]) -> list[str]:
    """The names to group by, each once. Raises for one that is unknown."""
    if not isinstance(by, Iterable):
        raise TypeError(f'`by` takes names such as ("tenant", "day"), or () for one total: {by!r}.')
    names = list(dict.fromkeys([by] if isinstance(by, str) else map(str, by)))
    for name in names:
        if name not in charges.GROUPS:
            hint = did_you_mean(name, charges.GROUPS)
            raise ValueError(f"Usage cannot be grouped by {name!r}. {hint}")
    return names


def _moment(name: str, given: date | None) -> datetime | None:
    if isinstance(given, datetime):
        if given.utcoffset() is None:
            raise ValueError(f"`{name}` has no time zone. Add tzinfo=UTC, or pass a date.")
        return given
    if not isinstance(given, date | None):
        raise TypeError(f"`{name}` takes a date, or a datetime with a time zone, not {given!r}.")
    return datetime.combine(given, time(), UTC) if given else None
