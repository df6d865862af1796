"""Rewinds a loop to a message, and asks first if that would pass calls that have acted."""

from collections.abc import Sequence
from typing import Any

from flask import request, url_for
from flask.typing import ResponseReturnValue

from flask_solidloop.admin import forms, selects
from flask_solidloop.admin.blueprint import ID, pages
from flask_solidloop.admin.rendering import db, done, found, record, render
from flask_solidloop.admin.selects import call
from flask_solidloop.store.models import Loop, Message
from flask_solidloop.store.queries import calls, loops

MAX_CALLS = 20


@pages.post(f"/messages/<{ID}:message_id>/rewind", right="control")
def rewind(message_id: int) -> ResponseReturnValue:
    """The form's `passes` names the calls that the operator has seen, and agrees to pass."""
    message = found(Message, message_id)
    loops.lock_lineage(db().connection(), message.loop_id)
    acted = _acted_since(message)
    if acted and forms.typed("passes") != _version(acted):
        return done(url_for(".confirm_rewind", message_id=message_id), leave=True)
    with forms.checking():
        found(Loop, message.loop_id).rewind(message, force=bool(acted))
    record(message.loop_id, f"rewound it to message #{message_id}{', by force' if acted else ''}")
    return done(url_for(".loop", loop_id=message.loop_id), leave="passes" in request.form)


@pages.get(f"/messages/<{ID}:message_id>/confirm-rewind", right="control")
def confirm_rewind(message_id: int) -> str:
    message = found(Message, message_id)
    acted = _acted_since(message)
    shown = {"calls": acted[:MAX_CALLS], "has_more": len(acted) > MAX_CALLS}
    return render("rewind.html", message=message, passes=_version(acted), **shown)


def _acted_since(message: Message) -> Sequence[Any]:
    """The newest first."""
    if message.hidden or message.position is None:
        return []
    ids = calls.with_effect(message.loop_id, message.position).with_only_columns(call.id)
    rows = selects.calls(selects.LINE).where(call.id.in_(ids.correlate(None)))
    return db().execute(rows.order_by(call.position.desc()).limit(MAX_CALLS + 1)).all()


def _version(acted: Sequence[Any]) -> str:
    return ",".join(str(row.id) for row in acted)
