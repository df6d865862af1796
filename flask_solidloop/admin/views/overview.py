"""The overview page, and the alerts that every page shows."""

from typing import Any

import sqlalchemy as sa

from flask_solidloop.admin import charts, rights, selects
from flask_solidloop.admin.blueprint import pages
from flask_solidloop.admin.listing import among, argument
from flask_solidloop.admin.rendering import db, render
from flask_solidloop.admin.views.approvals import ASKS_THE_USER, NEEDS_A_PERSON
from flask_solidloop.engine.maintenance import scheduler
from flask_solidloop.engine.runtime import current_runtime
from flask_solidloop.engine.throttling import reports
from flask_solidloop.store.models import Callback, Loop, ToolCall, last_reap
from flask_solidloop.store.models.base import NOW
from flask_solidloop.store.queries import health, leases, queue
from flask_solidloop.store.queries.queue import Queue
from flask_solidloop.store.states import LoopStatus

MAX_COUNTED = 50_000

_worker, _job = leases.table.c, queue.table.c


@pages.get("/", right="view")
def overview() -> str:
    own = rights.visible(Loop)
    by_status = (
        selects.count_up_to(MAX_COUNTED, selects.loop.status == s, own) for s in LoopStatus
    )
    latest = selects.loops().where(own).order_by(selects.loop.id.desc()).limit(8)
    asking = selects.count_up_to(MAX_COUNTED, ASKS_THE_USER, rights.visible(ToolCall))
    return render(
        "overview.html",
        now=db().scalar(sa.select(NOW)),
        counts=dict(zip(LoopStatus, db().execute(sa.select(*by_status)).one(), strict=True)),
        most=MAX_COUNTED,
        approvals=_needing_a_person(MAX_COUNTED),
        questions=db().scalar(sa.select(asking)),
        fleet=_fleet() if rights.operator().tenants is None else None,
        hooks=db().execute(selects.given_up_hooks().where(rights.visible(Callback))).all(),
        latest=db().execute(latest).all(),
        slow=health.slow_turns(db().connection(), own),
        range=_range(),
    )


@pages.get("/charts", right="view")
def trends() -> str:
    drawn, stride = charts.charts(_range())
    return render("charts.html", charts=drawn, stride=stride, range=_range(), ranges=charts.RANGES)


@pages.get("/alerts", right="view")
def alerts() -> str:
    """The banner of every page: how many calls need a person, unserved queues, and outages."""
    served = set(db().scalars(sa.select(sa.func.unnest(_worker.queues)).where(leases.IS_ALIVE)))
    return render(
        "alerts.html",
        approvals=_needing_a_person(99),
        closed=reports.closed_providers(db()) if rights.may(".limits") else [],
        unserved=[each.name.lower() for each in Queue if each not in served],
    )


def _needing_a_person(most: int) -> int:
    calls = selects.count_up_to(most, NEEDS_A_PERSON, rights.visible(ToolCall))
    children = selects.count_up_to(most, selects.blocks_its_parent(), rights.visible(Loop))
    return db().scalar(sa.select(calls + children)) or 0


def _fleet() -> dict[str, Any]:
    workers = sa.select(
        *_worker["hostname", "pid", "queues", "threads", "started_at", "seen_at"],
        sa.func.cardinality(_worker.held).label("busy"),
        leases.IS_ALIVE.label("is_alive"),
    ).order_by(leases.IS_ALIVE.desc(), _worker.started_at)
    return {
        "backlog": {each.name.lower(): _backlog(each) for each in Queue},
        "workers": db().execute(workers.limit(200)).all(),
        "schedules": scheduler.reports(current_runtime(), db().connection()),
        "reaped_at": db().scalar(sa.select(last_reap.c.ran_at)),
        "reap_interval": current_runtime().settings.reap_interval,
    }


def _range() -> str:
    return argument("range", among(charts.RANGES)) or "day"


def _backlog(which: Queue) -> Any:
    """How many jobs are due, and since when the oldest is."""
    due = queue.is_due(frozenset([which]))
    oldest = sa.select(sa.func.min(_job.available_at)).where(due).scalar_subquery()
    return db().execute(sa.select(selects.count_up_to(MAX_COUNTED, due), oldest)).one()
