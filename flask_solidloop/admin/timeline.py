"""A loop's latest steps on one axis of time, with the waits left out, and what operators did."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

import sqlalchemy as sa
from flask import url_for

from flask_solidloop.admin.rendering import db
from flask_solidloop.admin.selects import HAS_RUN, STANDING, call, message
from flask_solidloop.store.queries import actions
from flask_solidloop.store.states import Role

MAX_STEPS = 24
MAX_ACTIONS = 10


@dataclass
class Step:
    kind: str
    name: str
    url: str
    status: str
    created_at: datetime
    seconds: float | None
    start: float = 0
    """Seconds along the axis."""


@dataclass
class Timeline:
    entries: list[Any]
    """Steps, and rows of `actions`, the oldest first."""
    length: float
    has_earlier: bool


def timeline(loop_id: int) -> Timeline:
    steps = _latest_steps(loop_id)
    shown = steps[-MAX_STEPS:]
    idle = end = 0.0
    for step in shown:
        idle += max(0, step.created_at.timestamp() - idle - end)
        step.start = step.created_at.timestamp() - idle
        end = max(end, step.start + (step.seconds or 0))

    done = sa.select(actions.table, sa.literal("action").label("kind")).filter_by(loop_id=loop_id)
    acted = db().execute(done.order_by(actions.table.c.id.desc()).limit(MAX_ACTIONS + 1)).all()
    entries: list[Any] = [*shown, *acted[:MAX_ACTIONS]]
    entries.sort(key=lambda entry: entry.created_at)
    return Timeline(entries, end, len(steps) + len(acted) > len(entries))


def _latest_steps(loop_id: int) -> list[Step]:
    turns = sa.select(*message["id", "is_checkpoint", "created_at", "duration"], STANDING)
    turns = turns.where(message.loop_id == loop_id, message.role == Role.ASSISTANT)
    turns = turns.where(~message.meta.has_key("generated"))  # A check's own text took no turn.
    calls = sa.select(*call["id", "status", "name", "started_at", "duration"])
    calls = calls.where(call.loop_id == loop_id, call.started_at.is_not(None), HAS_RUN)

    steps = []
    for row in db().execute(turns.order_by(message.position.desc()).limit(MAX_STEPS + 1)):
        name = "checkpoint" if row.is_checkpoint else "model turn"
        url = url_for(".message", message_id=row.id)
        steps.append(Step("turn", name, url, row.standing, row.created_at, row.duration))
    for row in db().execute(calls.order_by(call.position.desc()).limit(MAX_STEPS + 1)):
        url = url_for(".call", call_id=row.id)
        steps.append(Step("call", row.name, url, row.status, row.started_at, row.duration))
    return sorted(steps, key=lambda step: step.created_at)
