"""The page of who has connected an account at which MCP server. It never reads `secrets`."""

import sqlalchemy as sa

from flask_solidloop.admin.blueprint import pages
from flask_solidloop.admin.listing import PAGE, argument, row_id
from flask_solidloop.admin.rendering import db, render
from flask_solidloop.store.models import OAuthConsent, OAuthGrant
from flask_solidloop.store.models.base import table_of


# A principal belongs to no tenant.
@pages.get("/connections", right="debug", all_tenants=True)
def connections() -> str:
    """List the grants, and the consents that have yet to be given, the newest first."""
    search, skipped = argument("search", str) or "", argument("skip", row_id) or 0
    grant, consent = table_of(OAuthGrant).c, table_of(OAuthConsent).c
    shared = "key", "principal", "server", "created_at"
    both = sa.union_all(
        sa.select(*grant[shared], *grant["issuer", "scopes", "refreshed_at"]),
        sa.select(*consent[shared], sa.null(), sa.null(), sa.null()).filter_by(given_at=None),
    ).subquery()
    names = sa.func.concat_ws(" ", both.c.principal, both.c.server, type_=sa.Text)
    words = search.replace(":", " ").split()
    found = sa.select(both).where(*(names.icontains(word, autoescape=True) for word in words))
    found = found.order_by(both.c.created_at.desc(), both.c.key)
    rows = db().execute(found.offset(skipped).limit(PAGE + 1)).all()
    return render(
        "connections.html",
        rows=rows[:PAGE],
        search=search,
        skipped=skipped,
        next_skip=skipped + PAGE if len(rows) > PAGE else None,
    )
