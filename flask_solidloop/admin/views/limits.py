"""The page of shared limits, and of providers that take no requests."""

import sqlalchemy as sa

from flask_solidloop.admin.blueprint import pages
from flask_solidloop.admin.listing import PAGE, argument, row_id
from flask_solidloop.admin.rendering import db, render
from flask_solidloop.engine.throttling import reports
from flask_solidloop.engine.throttling.limit_waiters import Usage
from flask_solidloop.store.models import SharedLimit
from flask_solidloop.store.queries import waitlists


# A key does not say which tenants share it.
@pages.get("/limits", right="view", all_tenants=True)
def limits() -> str:
    """List the limits by key, those that have lately held a step back first."""
    search, skipped = argument("search", str) or "", argument("skip", row_id) or 0
    keys = sa.select(SharedLimit).where(SharedLimit.key.icontains(search, autoescape=True))
    keys = keys.order_by(SharedLimit.refused_at.is_(None), SharedLimit.key)
    rows = db().scalars(keys.offset(skipped).limit(PAGE + 1)).all()
    waiting = waitlists.count_waiters(db())
    return render(
        "limits.html",
        limits=[
            (row.key, reports.caps(Usage(db(), row)), waiting.get(waitlists.name_of(row), 0))
            for row in rows[:PAGE]
        ],
        providers=reports.closed_providers(db()),
        search=search,
        skipped=skipped,
        next_skip=skipped + PAGE if len(rows) > PAGE else None,
    )
