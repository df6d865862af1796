"""Runs an agent's `check_input` and `check_output`, with no lock or connection held."""

from dataclasses import replace
from itertools import takewhile
from typing import Any

import sqlalchemy as sa

from flask_solidloop.content import storable
from flask_solidloop.engine.runtime.agent_settings import setting
from flask_solidloop.engine.steps.base import Step
from flask_solidloop.engine.steps.turn import decide, output
from flask_solidloop.engine.steps.turn.outcome import (
    Failed,
    Held,
    InputRefused,
    Replaced,
    Replied,
    TurnOutcome,
)
from flask_solidloop.errors import Hold, Refuse, Revise
from flask_solidloop.llm.chat import is_paused
from flask_solidloop.store.host_session import commit_keeping_rows
from flask_solidloop.store.models import Message
from flask_solidloop.store.queries.rows import LoopRow
from flask_solidloop.store.states import Reason


def check_input(step: Step[LoopRow, Any], attempt: decide.Attempt) -> InputRefused | None:
    """Check what users have written since the model's last turn, up to the first refusal."""
    entries = reversed(step.claim.history.entries)
    unread = takewhile(lambda entry: entry.message.role == "user", entries)
    if not (positions := [entry.position for entry in unread]):
        return None
    rows = sa.select(Message).filter_by(loop_id=step.loop.id).where(Message.position.in_(positions))
    messages = step.session.scalars(rows.order_by(Message.position)).all()
    commit_keeping_rows(step.session)
    for message in (each for each in messages if not each.meta.get("generated")):
        message_id = message.id
        with step.runtime.context_of(step.agent):
            try:
                step.agent.check_input(message)
            except Refuse as refusal:
                is_typed = attempt.settings.output_type is not None
                return InputRefused(message_id, storable(refusal.text), fails_loop=is_typed)
    return None


def check_output(
    step: Step[LoopRow, Any], attempt: decide.Attempt, replied: Replied
) -> TurnOutcome:
    """What becomes of a reply. Any but a final answer enters the history as withheld."""
    reply, withheld = replied.reply, replace(replied, passed_check=False)
    if reply.tool_calls or is_paused(reply) or replied.correction:
        return withheld
    answer = output.read(attempt.settings.output_type, reply.content, replied.output)
    with step.runtime.context_of(step.agent):
        try:
            step.agent.check_output(answer)
        except Revise as revise:
            return decide.revising(attempt, withheld, storable(str(revise.why)))
        except Refuse as refusal:
            if attempt.settings.output_type:
                return Failed(Reason.REFUSED, f"check_output refused the answer: {refusal.text}")
            return Replaced(storable(refusal.text))
        except Hold as hold:
            preview = storable(f"{hold.why}\n\n{reply.content}")
            return Held(reply, replied.output, preview, setting(step.agent, "approval_timeout"))
    return replace(replied, passed_check=True)
