"""Actions on all the loops that match the list's filter: the count, its confirmation, progress."""

from collections.abc import Sequence

import psycopg
import sqlalchemy as sa
from flask import abort, request, url_for
from flask.typing import ResponseReturnValue

from flask_solidloop.admin import listing, rights
from flask_solidloop.admin.blueprint import ID, pages
from flask_solidloop.admin.rendering import db, done, found, render, visitor
from flask_solidloop.admin.selects import loop
from flask_solidloop.admin.views.lists import loop_filters
from flask_solidloop.engine.api.bulk_actions import VERBS
from flask_solidloop.errors import InvalidTransition
from flask_solidloop.store.models import BulkAction, Loop
from flask_solidloop.store.queries import actions, selection
from flask_solidloop.store.states import LoopStatus, Reason

MAX_LOOPS = 100_000
COUNT_SECONDS = 20


@pages.post(f"/bulk/<any({', '.join(VERBS)}):verb>", right="control")
def count_bulk(verb: str) -> ResponseReturnValue:
    """Note which loops match now. Only those are acted on, and only after a confirmation."""
    given, tenants = listing.conditions(loop_filters()), rights.operator().tenants
    ids = _matching(VERBS[verb].applies, rights.visible(Loop), *given.values())
    if not ids:
        raise InvalidTransition(f"No loop that matches the filter can be {VERBS[verb].past}.")
    filters = {name: request.args[name].strip() for name in given}
    for name, states in ("status", LoopStatus), ("reason", Reason):
        filters |= {name: listing.among(list(states))(filters[name])} if name in filters else {}

    actions.forget_old_bulk_actions(db().connection())
    counted = BulkAction(verb=verb, by=visitor(), filters=filters, loop_ids=ids, total=len(ids))
    counted.tenants = None if tenants is None else sorted(tenants)
    db().add(counted)
    db().flush()
    return done(url_for(".bulk", bulk_id=counted.id), leave=True)


@pages.get(f"/bulk/<{ID}:bulk_id>", right="view")
def bulk(bulk_id: int) -> str:
    this = found(BulkAction, bulk_id)
    groups: Sequence[object] = []
    if not (this.due_at or this.finished_at):
        ids = sa.select(sa.func.unnest(BulkAction.loop_ids)).filter_by(id=bulk_id)
        groups = selection.summary(db().connection(), loop.id.in_(ids))
    return render("bulk.html", this=this, past=VERBS[this.verb].past, groups=groups)


@pages.post(f"/bulk/<{ID}:bulk_id>/confirm", right="control")
def confirm_bulk(bulk_id: int) -> ResponseReturnValue:
    found(BulkAction, bulk_id)
    if not actions.confirm(db().connection(), bulk_id, visitor()):
        raise InvalidTransition(
            "It has been confirmed or cancelled already, or its count is over an hour old."
        )
    return done(url_for(".bulk", bulk_id=bulk_id))


@pages.post(f"/bulk/<{ID}:bulk_id>/cancel", right="control")
def cancel_bulk(bulk_id: int) -> ResponseReturnValue:
    actions.finish(db().connection(), found(BulkAction, bulk_id).id, cancelled_by=visitor())
    return done(url_for(".bulk", bulk_id=bulk_id))


def _matching(*conditions: listing.Condition) -> list[int]:
    """The oldest first, and so a parent before its children."""
    db().execute(sa.select(sa.func.set_config("statement_timeout", f"{COUNT_SECONDS}s", True)))
    matching = sa.select(loop.id).where(*conditions).order_by(loop.id + 0).limit(MAX_LOOPS + 1)
    try:
        ids = list(db().scalars(matching))
    except sa.exc.OperationalError as error:
        if not isinstance(error.orig, psycopg.errors.QueryCanceled):
            raise
        abort(400, f"Counting took over {COUNT_SECONDS} s. Add a status or an agent to the filter.")
    if len(ids) > MAX_LOOPS:
        abort(400, f"Over {MAX_LOOPS:,} loops match, which is the limit. Narrow the filter.")
    return ids
