"""What a loop's page tells of its descendants."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from flask_solidloop.admin import selects
from flask_solidloop.admin.rendering import db
from flask_solidloop.admin.selects import loop, message
from flask_solidloop.store.queries import loops
from flask_solidloop.store.states import WaitingFor

MAX_CHILDREN = 20


@dataclass(frozen=True)
class Family:
    children: Sequence[Any]
    """The newest."""
    stuck: Sequence[Any]
    """Descendants that are paused or need a person."""
    totals: Any
    """Of the loop and all below it: `children`, `tokens`, `cost`, `unpriced` and `pending`."""


def family_of(loop_id: int) -> Family:
    below = sa.select(loops.descendants(loop_id).c.id).scalar_subquery()
    descendants = sa.func.array(below)
    members = sa.any_(sa.func.array_append(descendants, sa.cast(loop_id, sa.BigInteger)))
    pending = sa.select(sa.func.count()).where(
        message.due_at.is_not(None), message.loop_id == members
    )
    totals = sa.select(
        sa.func.count().filter(loop.parent_id == loop_id).label("children"),
        sa.func.sum(loop.tokens_prompt + loop.tokens_completion).label("tokens"),
        sa.func.sum(loop.cost).label("cost"),
        sa.func.bool_or(loop.unpriced).label("unpriced"),
        pending.scalar_subquery().label("pending"),
    ).where(loop.id == members)

    newest = selects.loops().order_by((loop.id + 0).desc()).limit(MAX_CHILDREN)
    is_stuck = (loop.status == "paused") | loop.waiting_for.in_(
        [each for each in WaitingFor if each.needs_a_person]
    )
    return Family(
        db().execute(newest.where(loop.parent_id == loop_id)).all(),
        db().execute(newest.where(loop.id == sa.any_(descendants), is_stuck)).all(),
        db().execute(totals).one(),
    )
