"""A loop's page, and what keeps it live: a stream of text, and its parts that change."""

import logging
from typing import Any

import sqlalchemy as sa
from flask import Response
from flask.typing import ResponseReturnValue

from flask_solidloop.admin import selects, transcript
from flask_solidloop.admin.blueprint import ID, pages
from flask_solidloop.admin.family import family_of
from flask_solidloop.admin.listing import argument, row_id
from flask_solidloop.admin.rendering import db, found, gone, render
from flask_solidloop.admin.timeline import timeline
from flask_solidloop.engine.runtime import current_runtime
from flask_solidloop.engine.runtime.agent_settings import setting
from flask_solidloop.engine.state.controls import merged_budget
from flask_solidloop.engine.throttling import reports
from flask_solidloop.limits import Budget
from flask_solidloop.store.models import Callback, Loop, McpSession, Outage
from flask_solidloop.store.models.base import table_of
from flask_solidloop.store.queries.progress import Cursor
from flask_solidloop.store.states import WaitingFor
from flask_solidloop.web import sse

logger = logging.getLogger("flask_solidloop")

_STREAMED = frozenset({"text", "reasoning", "progress", "revision"})


@pages.get(f"/loops/<{ID}:loop_id>", right="view")
def loop(loop_id: int) -> str:
    row, before = _read(loop_id) or gone(Loop, loop_id), argument("before", row_id)
    page = transcript.read_page(loop_id, before=before)
    return render("loop.html", page=page, is_latest=before is None, **_template_values(row))


@pages.get(f"/loops/<{ID}:loop_id>/changes", right="view")
def changes(loop_id: int) -> ResponseReturnValue:
    row = _read(loop_id)
    seen = argument("revision", row_id)
    if row and seen is not None and row.hid_in_revision > seen:  # Earlier messages have changed.
        whole = render(
            "loop_changes.html", page=transcript.read_page(loop_id), **_template_values(row)
        )
        return whole, {"HX-Retarget": "#history", "HX-Reswap": "innerHTML"}
    page = transcript.read_page(loop_id, start=argument("start", row_id) or 0)
    if row is None or page.has_earlier:
        return "", 204, {"HX-Refresh": "true"}
    return render("loop_changes.html", page=page, **_template_values(row))


@pages.get(f"/loops/<{ID}:loop_id>/stream", right="view")
def stream(loop_id: int) -> Response:
    """Stream only new text. The page gets finished messages as HTML, so the history is skipped."""
    found(Loop, loop_id)
    return sse.respond(current_runtime(), loop_id, _STREAMED, Cursor(position=10**17))


def _read(loop_id: int) -> sa.Row[Any] | None:
    """Every column, the engine's too. Read it before the transcript, which may then be newer."""
    return db().execute(sa.select(table_of(Loop)).filter_by(id=loop_id)).first()


def _template_values(row: sa.Row[Any]) -> dict[str, Any]:
    of_loop = selects.loop
    servers = sa.select(McpSession.id, McpSession.name).filter_by(loop_id=row.id)
    return {
        "this": row,
        "title": db().execute(selects.loops().where(of_loop.id == row.id)).one().title,
        "pending": transcript.pending(row.id),
        "family": family_of(row.id),
        "servers": db().execute(servers.order_by(McpSession.id)).all(),
        "hooks": db().execute(selects.given_up_hooks().where(Callback.loop_id == row.id)).all(),
        "timeline": timeline(row.id),
        "budget": _budget(row),
        "holdup": _holdup(row),
    }


def _holdup(row: sa.Row[Any]) -> str | Outage | None:
    """The key of the limit, or the closed provider, that the loop waits for."""
    if row.waiting_for is WaitingFor.PROVIDER:
        key = (row.waits_on or "").partition(" ")[2]
        return db().scalar(sa.select(Outage).where(Outage.key == key, reports.IS_CLOSED))
    return db().get_one(Loop, row.id).limit if row.waiting_for is WaitingFor.LIMIT else None


def _budget(row: sa.Row[Any]) -> Budget | None:
    budget: Budget | None = None
    try:
        with db().begin_nested():
            budget = setting(current_runtime().agent_of(db().get_one(Loop, row.id)), "budget")
    except Exception:  # The host's own code may be why the loop failed, and the page must open.
        logger.debug("Loop %s: its budget cannot be read", row.id, exc_info=True)
    return merged_budget(row.budget, budget)
