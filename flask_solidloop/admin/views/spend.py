"""The page of spend: the ledger's sums by tenant, agent, model or day."""

from datetime import UTC, date, datetime, time, timedelta
from operator import attrgetter

from flask import abort

from flask_solidloop.admin import rights
from flask_solidloop.admin.blueprint import pages
from flask_solidloop.admin.listing import among, argument
from flask_solidloop.admin.rendering import db, render
from flask_solidloop.engine.api import inputs
from flask_solidloop.store.queries import charges
from flask_solidloop.store.queries.charges import GROUPS, SUMS

MAX_ROWS = 200


@pages.get("/spend", right="view")
def spend() -> str:
    today = datetime.now(UTC).date()
    last = argument("to", _day) or today
    first = argument("from", _day) or last.replace(day=1)
    if first > last:
        abort(400, f"The first day, {first}, is after the last, {last}.")
    tenant, by = argument("tenant", inputs.tenant), argument("by", among(GROUPS)) or "tenant"

    since, until = (datetime.combine(day, time(), UTC) for day in (first, last + timedelta(days=1)))
    own = rights.visible(charges.table)
    rows = charges.sums(db().connection(), [by], since, until, tenant, own)
    rows.sort(key=attrgetter("day") if by == "day" else lambda row: row.cost or 0, reverse=True)
    total = {name: sum(getattr(row, name) or 0 for row in rows) for name in SUMS}
    return render(
        "spend.html",
        rows=rows[:MAX_ROWS],
        count=len(rows),
        total=total | ({"cost": None} if total["unpriced"] == total["requests"] else {}),
        by=by,
        groups=GROUPS,
        chosen={"from": first, "to": last, "tenant": tenant},
    )


def _day(text: str) -> date:
    return min(date.fromisoformat(text), date.max - timedelta(days=1))
