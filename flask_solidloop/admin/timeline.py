"""A loop's latest steps on one axis of time, with the waits between them left out."""

from dataclasses import dataclass

import sqlalchemy as sa
from flask import url_for

from flask_solidloop.admin.rendering import db
from flask_solidloop.admin.selects import HAS_RUN, call, message
from flask_solidloop.store.states import Role

MAX_STEPS = 24


@dataclass
class Step:
    kind: str
    name: str
    url: str
    status: str
    start: float
    seconds: float | None


def timeline(loop_id: int) -> tuple[list[Step], float]:
    """The steps, whose `start` counts from the first, and the length of the axis."""
    turns = sa.select(*message["id", "status", "is_checkpoint", "created_at", "duration"])
    turns = turns.where(message.loop_id == loop_id, message.role == Role.ASSISTANT)
    calls = sa.select(*call["id", "status", "name", "started_at", "duration"])
    calls = calls.where(call.loop_id == loop_id, call.started_at.is_not(None), HAS_RUN)

    steps = []
    for row in db().execute(turns.order_by(message.position.desc()).limit(MAX_STEPS)):
        name = "checkpoint" if row.is_checkpoint else "model turn"
        url = url_for(".message", message_id=row.id)
        steps.append(Step("turn", name, url, row.status, row.created_at.timestamp(), row.duration))
    for row in db().execute(calls.order_by(call.position.desc()).limit(MAX_STEPS)):
        url = url_for(".call", call_id=row.id)
        steps.append(
            Step("call", row.name, url, row.status, row.started_at.timestamp(), row.duration)
        )
    steps = sorted(steps, key=lambda step: step.start)[-MAX_STEPS:]

    idle = end = 0.0
    for step in steps:
        idle += max(0, step.start - idle - end)
        step.start -= idle
        end = max(end, step.start + (step.seconds or 0))
    return steps, end
